-- Messages that a bridge's remote broker has not acknowledged yet.
CREATE TABLE mqtt_bridge_outbox (
    id BIGINT PRIMARY KEY,
    bridge TEXT COLLATE "C" NOT NULL,
    message BYTEA NOT NULL -- under its remote topic
);
CREATE INDEX mqtt_bridge_outbox_by_bridge ON mqtt_bridge_outbox (bridge, id);
