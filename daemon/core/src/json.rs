//! A bound on JSON before it is parsed, since a value of two bytes can take a hundred in memory.

/// Whether there are more than `limit` values, not counting what is inside those of the key `opaque`.
pub fn has_more_values(json: &[u8], limit: usize, opaque: Option<&str>) -> bool {
    if json.len() <= limit {
        return false;
    }
    let (mut count, mut rest, mut key, mut opaque_depth) = (0, json, &json[..0], 0usize);
    while let [byte, after @ ..] = rest {
        rest = after;
        match byte {
            b'"' => (key, rest) = split_string(rest),
            b'[' | b'{' if opaque_depth > 0 || opaque.is_some_and(|name| name.as_bytes() == key) => opaque_depth += 1,
            b']' | b'}' => (opaque_depth, key) = (opaque_depth.saturating_sub(1), &[]),
            b'[' | b'{' | b',' if opaque_depth == 0 => (count, key) = (count + 1, &[]),
            _ => (),
        }
    }
    count > limit
}

/// The text up to the closing quote, and what follows that.
fn split_string(input: &[u8]) -> (&[u8], &[u8]) {
    let mut end = 0;
    while input.get(end).is_some_and(|&byte| byte != b'"') {
        end += if input[end] == b'\\' { 2 } else { 1 };
    }
    (&input[..end.min(input.len())], input.get(end + 1..).unwrap_or_default())
}

#[test]
fn text_and_opaque_values_count_once() {
    for (json, values) in [
        (r#"[1, 2, [3, 4]]"#, 5),
        (r#"["a,\",[b\\", "{,"]"#, 2),
        (r#"{"body": [1, {"a": [2, 3]}], "more": [4, 5]}"#, 4),
        (r#"["body", [1, 2]]"#, 4),
        (r#"{"body": 1, "a": "cut, short\"#, 2),
    ] {
        let has_more = |limit| has_more_values(json.as_bytes(), limit, Some("body"));
        assert!(has_more(values - 1) && !has_more(values), "{json}");
    }
}
