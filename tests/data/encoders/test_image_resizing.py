import numpy as np
from support.media_files import decode_image, write_image


def test_padding_keeps_both_ends_and_the_aspect_ratio(tmp_path):
    strip = np.full((10, 100), 100, np.uint8)
    strip[:, :10] = 0
    strip[:, -10:] = 200
    decoded = decode_image(write_image(tmp_path / "a.png", strip), (20, 20, 1), resize="pad")[0, ..., 0]
    assert (decoded[9:11, 0] == 0).all()
    assert (decoded[9:11, -1] == 200).all()
    assert (abs(np.delete(decoded, [9, 10], 0) - 100.0) <= 1).all()


def test_alpha_is_blended_over_white_and_cropping_keeps_the_center(tmp_path):
    pixels = np.full((10, 90, 4), [0, 0, 0, 255], np.uint8)
    pixels[:, 30:60, 3] = 51
    assert (decode_image(write_image(tmp_path / "a.png", pixels), (5, 5, 3), resize="crop") == 204).all()
