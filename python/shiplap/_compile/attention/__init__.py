"""Attention: from stock and Shiplap's own calls to one op, and from that op to `lap.attention`."""
