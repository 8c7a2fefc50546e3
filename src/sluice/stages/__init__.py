"""One function per stage: store references in, store references out."""
