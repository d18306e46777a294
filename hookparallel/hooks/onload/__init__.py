"""Giving a block, for as long as it runs, the weights that rest on another device."""
