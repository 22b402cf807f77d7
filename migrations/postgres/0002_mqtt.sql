CREATE TABLE mqtt_sessions (
    id BIGINT PRIMARY KEY,
    user_id BIGINT NOT NULL, -- 0 for clients without a login
    client_id TEXT COLLATE "C" NOT NULL,
    expiry BIGINT NOT NULL, -- seconds that it lasts after its client has left
    expires_at BIGINT, -- NULL while the client is connected
    sent_through BIGINT NOT NULL, -- no backlog entry with a higher id has been sent
    will_delay BIGINT NOT NULL, -- seconds
    will_lifetime BIGINT, -- seconds, counted from when it is published
    will_at BIGINT, -- set while a will waits out its delay
    will BYTEA,
    UNIQUE (client_id, user_id)
);
CREATE INDEX mqtt_sessions_by_user ON mqtt_sessions (user_id);
CREATE INDEX mqtt_sessions_by_expiry ON mqtt_sessions (expires_at);
CREATE INDEX mqtt_sessions_by_will ON mqtt_sessions (will_at) WHERE will_at IS NOT NULL;

CREATE TABLE mqtt_subscriptions (
    session_id BIGINT NOT NULL,
    filter TEXT COLLATE "C" NOT NULL, -- as the client wrote it, with any $share/NAME/ in front
    options BIGINT NOT NULL, -- the options byte of SUBSCRIBE
    identifier BIGINT,
    replay_from TEXT COLLATE "C", -- the topic at which an unfinished replay of retained messages goes on
    position BIGINT, -- how far it has read, where a module serves it
    PRIMARY KEY (session_id, filter)
);

-- Packet ids of QoS 2 messages that were taken from the client and that it has not released.
CREATE TABLE mqtt_received (
    session_id BIGINT NOT NULL,
    packet_id BIGINT NOT NULL,
    PRIMARY KEY (session_id, packet_id)
);

CREATE TABLE mqtt_groups (
    id BIGINT PRIMARY KEY,
    filter TEXT COLLATE "C" NOT NULL UNIQUE -- $share/NAME/FILTER
);

-- A backlog has the id of its session or group.
CREATE TABLE mqtt_backlogs (
    id BIGINT PRIMARY KEY,
    length BIGINT NOT NULL -- its rows in mqtt_entries
);

-- Backlogs that have ended, while their entries are deleted in slices.
CREATE TABLE mqtt_discarded (id BIGINT PRIMARY KEY);

CREATE TABLE mqtt_entries (
    backlog_id BIGINT NOT NULL,
    id BIGINT NOT NULL,
    qos BIGINT NOT NULL,
    released BIGINT NOT NULL, -- 1 once the client has answered a QoS 2 message with PUBREC
    delivery BYTEA NOT NULL, -- the retain flag and the subscription identifiers
    expires_at BIGINT,
    size BIGINT NOT NULL,
    message_id BIGINT, -- a large message is in mqtt_messages, once for all its entries
    message BYTEA,
    PRIMARY KEY (backlog_id, id)
);
CREATE INDEX mqtt_entries_by_message ON mqtt_entries (message_id) WHERE message_id IS NOT NULL;
CREATE INDEX mqtt_entries_by_expiry ON mqtt_entries (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE mqtt_messages (
    id BIGINT PRIMARY KEY,
    message BYTEA NOT NULL
);

-- Changes to backlogs that are committed but may not be in the tables above yet, one row for each commit.
CREATE TABLE mqtt_journal (
    id BIGINT PRIMARY KEY,
    records BYTEA NOT NULL
);
