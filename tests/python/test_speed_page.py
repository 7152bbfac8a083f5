from speed_page.pages import page_texts


def test_the_pages_are_what_the_measurements_give():
    """If not, `make speed-page TABLES=none` writes them."""
    for path, text in page_texts().items():
        assert path.read_text("utf-8") == text, path.name
