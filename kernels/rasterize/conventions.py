"""The constants of gsplat 1.5.3's rasterizer, which every back end follows. cpu/stages.h repeats them."""

NEAR_PLANE, FAR_PLANE = 0.01, 1e10
BLUR = 0.3  # added to the 2D covariance's diagonal, in square pixels
FRUSTUM_MARGIN = 0.15  # of the image's size; a mean further out takes the Jacobian of this margin
MIN_ALPHA, MAX_ALPHA = 1 / 255, 0.999
MIN_TRANSMITTANCE = 1e-4  # a pixel stops before the splat that would take it this low
