"""Documents from office programs, books and web pages. anydoc reads most, once what it would miss is marked."""
