"""From files to cells or arrays. A reader decides nothing about what a cell means."""
