tilepipe_add_layer(layout notation.cc)
