-- Times are milliseconds since 1970. Every id comes from this counter and is never used again.
CREATE TABLE counter (last_id BIGINT NOT NULL);
INSERT INTO counter VALUES (0);

CREATE TABLE users (
    id BIGINT PRIMARY KEY,
    name TEXT COLLATE "C" NOT NULL UNIQUE,
    password_hash TEXT COLLATE "C",
    email TEXT COLLATE "C",
    roles TEXT COLLATE "C" NOT NULL, -- a JSON list of names
    created_at BIGINT NOT NULL
);

CREATE TABLE tokens (
    id BIGINT PRIMARY KEY,
    user_id BIGINT NOT NULL,
    digest BYTEA NOT NULL, -- SHA-256 of the token
    label TEXT COLLATE "C",
    created_at BIGINT NOT NULL
);
CREATE INDEX tokens_by_user ON tokens (user_id);

CREATE TABLE idempotency (
    key BYTEA PRIMARY KEY, -- a digest of the user's id and their key
    request BYTEA NOT NULL, -- a digest of the request
    answer TEXT COLLATE "C" NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX idempotency_by_expiry ON idempotency (expires_at);

CREATE TABLE retained (
    topic TEXT COLLATE "C" PRIMARY KEY,
    expires_at BIGINT,
    message BYTEA NOT NULL
);
CREATE INDEX retained_by_expiry ON retained (expires_at) WHERE expires_at IS NOT NULL;
