-- Times are milliseconds since 1970. Every id comes from this counter and is never used again.
CREATE TABLE counter (last_id INTEGER NOT NULL) STRICT;
INSERT INTO counter VALUES (0);

CREATE TABLE users (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    password_hash TEXT,
    email TEXT,
    roles TEXT NOT NULL, -- a JSON list of names
    created_at INTEGER NOT NULL
) STRICT;

CREATE TABLE tokens (
    id INTEGER PRIMARY KEY,
    user_id INTEGER NOT NULL,
    digest BLOB NOT NULL, -- SHA-256 of the token
    label TEXT,
    created_at INTEGER NOT NULL
) STRICT;
CREATE INDEX tokens_by_user ON tokens (user_id);

CREATE TABLE idempotency (
    key BLOB PRIMARY KEY, -- a digest of the user's id and their key
    request BLOB NOT NULL, -- a digest of the request
    answer TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX idempotency_by_expiry ON idempotency (expires_at);

CREATE TABLE retained (
    topic TEXT PRIMARY KEY,
    expires_at INTEGER,
    message BLOB NOT NULL
) STRICT;
CREATE INDEX retained_by_expiry ON retained (expires_at) WHERE expires_at IS NOT NULL;
