"""Teaching the network, on a generated city, to follow the reference's light and to leave transients out."""
