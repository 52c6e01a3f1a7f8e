"""Where items are kept between epochs, and the room that there is for them."""
