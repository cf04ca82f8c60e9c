-- One row for each record. The value is the record's JSON, so that any key-value store can hold
-- the same data.
CREATE TABLE records (
    kind  TEXT NOT NULL,
    name  TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (kind, name)
) STRICT;
