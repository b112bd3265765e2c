"""Online 3D bin packing on whole-number lengths, so that cells, thousandths and millimetres are all exact.

A box is a row (x1, y1, z1, x2, y2, z2): its low and high corner. A placement is a row (x, y, z, sx, sy, sz): the low
corner and the sides as placed. Areas and volumes are floats, since they can overflow 64 bits.
"""
