"""RFC 3339 timestamps as exact instants, in Polars expressions."""

import polars as pl

_RFC_3339 = (
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ]([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?"
    r"([Zz]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])$"
)


def nanoseconds(column: str) -> pl.Expr:
    """Since 1970, or null. In 128 bits, as Polars' own nanoseconds end in the year 2262."""
    text = pl.col(column)

    def number(start: int) -> pl.Expr:
        return text.str.slice(start, 2).cast(pl.Int64, strict=False)

    days = text.str.slice(0, 10).str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64)
    east = pl.when(text.str.slice(-6, 1) == "-").then(-1).otherwise(1)
    offset = (east * (number(-5) * 3600 + number(-2) * 60)).fill_null(0)
    seconds = days * 86_400 + number(11) * 3600 + number(14) * 60 + number(17) - offset
    fraction = text.str.extract(r"\.([0-9]{1,9})").str.pad_end(9, "0").cast(pl.Int64).fill_null(0)
    return pl.when(text.str.contains(_RFC_3339)).then(seconds.cast(pl.Int128) * 10**9 + fraction)
