"""SIFT keypoints and descriptors (Lowe 2004). The tests take OpenCV's SIFT for this kernel's plain twin."""
