-- Messages that a bridge's remote broker has not acknowledged yet.
CREATE TABLE mqtt_bridge_outbox (
    id INTEGER PRIMARY KEY,
    bridge TEXT NOT NULL,
    message BLOB NOT NULL -- under its remote topic
) STRICT;
CREATE INDEX mqtt_bridge_outbox_by_bridge ON mqtt_bridge_outbox (bridge, id);
