"""PDFs, through PDFium: a page as text that keeps its layout, and as a picture where text cannot tell it."""
