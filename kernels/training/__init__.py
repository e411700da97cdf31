"""The parts of a training step around the rendering: the change of colours, the loss and the optimizer."""
