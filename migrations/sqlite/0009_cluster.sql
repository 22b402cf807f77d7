-- In a cluster: the node that the client is connected to, and how many messages it takes at once.
ALTER TABLE mqtt_sessions ADD COLUMN node INTEGER;
ALTER TABLE mqtt_sessions ADD COLUMN credit INTEGER;
-- In a cluster: the node that the source is connected to.
ALTER TABLE relay_stream ADD COLUMN node INTEGER;
