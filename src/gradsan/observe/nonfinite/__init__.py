"""Finding the op that first gave a NaN or an infinity."""
