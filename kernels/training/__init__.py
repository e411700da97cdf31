"""The parts of a training step that follow the rendering: the loss and the optimizer."""
