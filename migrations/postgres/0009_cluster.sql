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

-- 1 once this transaction has the writer's lock, or 0 if that takes long. An advisory lock is fair, and unlike a row's
-- costs a transaction that changes nothing no write.
CREATE FUNCTION take_turn() RETURNS BIGINT LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1836279655, 1);
    RETURN 1;
EXCEPTION WHEN lock_not_available THEN
    RETURN 0;
END $$;

-- A text's words as SQLite's index sees them, whatever the database's locale: no case and no accents. Longest first.
CREATE FUNCTION chat_split(text TEXT) RETURNS TEXT[] IMMUTABLE LANGUAGE sql AS $$
    SELECT ARRAY(
        SELECT left(word, 200) COLLATE "C" AS cut
        FROM regexp_split_to_table(
            lower(regexp_replace(normalize(text, NFD), '[\u0300-\u036f]', '', 'g') COLLATE "und-x-icu"), '[^[:alnum:]]+'
        ) AS word
        WHERE word <> '' GROUP BY cut ORDER BY max(length(word)) DESC
    )
$$;

-- Unlike an inverted index, this gives a word's latest messages without reading all of them.
DROP INDEX chat_words;
CREATE TABLE chat_terms (
    room_id BIGINT NOT NULL,
    word TEXT COLLATE "C" NOT NULL,
    id BIGINT NOT NULL,
    PRIMARY KEY (room_id, word, id)
);
INSERT INTO chat_terms SELECT room_id, unnest(chat_split(text)), id FROM chat_events;
-- By id, since a newer ICU may split a text in another way.
CREATE INDEX chat_terms_by_message ON chat_terms (id);
CREATE FUNCTION chat_index() RETURNS TRIGGER LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        DELETE FROM chat_terms WHERE id = OLD.id;
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO chat_terms SELECT NEW.room_id, unnest(chat_split(NEW.text)), NEW.id;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER chat_index AFTER INSERT OR DELETE OR UPDATE OF text ON chat_events FOR EACH ROW EXECUTE FUNCTION chat_index();
