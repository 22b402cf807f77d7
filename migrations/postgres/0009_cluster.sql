-- In a cluster: the node that the client is connected to, and how many messages it takes at once.
ALTER TABLE mqtt_sessions ADD COLUMN node BIGINT;
ALTER TABLE mqtt_sessions ADD COLUMN credit BIGINT;
-- In a cluster: the node that the source is connected to.
ALTER TABLE relay_stream ADD COLUMN node BIGINT;

ALTER TABLE counter ADD COLUMN last_news BIGINT NOT NULL DEFAULT 0;
-- It keeps this cluster's subjects apart from those of others on the same NATS.
ALTER TABLE counter ADD COLUMN cluster TEXT NOT NULL DEFAULT gen_random_uuid();

-- A node's writer holds an advisory lock on its id.
CREATE TABLE cluster_nodes (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name TEXT COLLATE "C" NOT NULL UNIQUE,
    version TEXT COLLATE "C" NOT NULL,
    joined_at BIGINT NOT NULL,
    settings BYTEA NOT NULL -- digests by key
);

-- What each recent commit has to tell the other nodes, numbered without gaps.
CREATE TABLE cluster_news (
    id BIGINT PRIMARY KEY,
    records BYTEA NOT NULL
);
ALTER TABLE cluster_news ALTER COLUMN records SET STORAGE EXTERNAL;

CREATE UNLOGGED TABLE cluster_memos (
    key BYTEA PRIMARY KEY,
    value BYTEA NOT NULL,
    expires_at BIGINT NOT NULL
);
