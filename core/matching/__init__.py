"""Finding what photos share: from keypoints or a workspace's tracks to samples of the same surfaces."""
