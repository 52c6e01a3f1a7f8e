"""Colours for lines and bars. Text takes the page's own: no colour is legible on every theme."""

# After Okabe and Ito's palette for colour-blind readers, at a lightness that has a contrast of
# 3 on both white and near-black.
BLUE = "#2b8cd6"
ORANGE = "#d97400"
GREEN = "#00996f"
PINK = "#c4679c"
VIOLET = "#8c6fd1"
RED = "#d9463e"
GREY = "#7b7f87"
