"""Works out the fixes that take more than a line of their rule."""
