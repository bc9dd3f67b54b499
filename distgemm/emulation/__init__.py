"""Full-precision products on int8 tensor cores, by the Ozaki II scheme."""
