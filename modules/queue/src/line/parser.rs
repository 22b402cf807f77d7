//! The line protocol's text, without I/O: a verb on one line, then its arguments, one a line.

use messaging_core::{Refusal, RefusalKind};
use std::collections::VecDeque;
use std::fmt::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Auth,
    AddTopic,
    GetTopics,
    AddPost,
    GetPosts,
    Subscribe,
    Push,
    Pop,
    Quit,
}

/// Each with its name and its number of arguments.
const VERBS: [(Verb, &str, usize); 9] = [
    (Verb::Auth, "AUTH", 2),
    (Verb::AddTopic, "ADD_TOPIC", 1),
    (Verb::GetTopics, "GET_TOPICS", 0),
    (Verb::AddPost, "ADD_POST", 3),
    (Verb::GetPosts, "GET_POSTS", 1),
    (Verb::Subscribe, "SUBSCRIBE", 1),
    (Verb::Push, "PUSH", 2),
    (Verb::Pop, "POP", 1),
    (Verb::Quit, "QUIT", 0),
];

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Known(Verb, Vec<String>),
    /// One of its arguments could not be read.
    Invalid(Refusal),
    /// Nothing after it can be read, since its arguments cannot be counted.
    UnknownVerb,
}

/// Names no text of the client's, which may have been a password on the wrong line.
pub fn unknown_verb_advice() -> String {
    format!("the verbs are {}, each on a line of its own", VERBS.map(|(_, name, _)| name).join(", "))
}

struct Started {
    verb: Verb,
    missing: usize,
    arguments: Result<Vec<String>, Refusal>,
}

#[derive(Default)]
pub struct Parser {
    line: Vec<u8>,
    /// The line is too long, and the rest of it is being passed over.
    is_skipping: bool,
    started: Option<Started>,
}

impl Parser {
    /// The size of the request that is not complete.
    pub fn held_bytes(&self) -> usize {
        let arguments = self.started.iter().flat_map(|started| started.arguments.iter().flatten());
        self.line.len() + arguments.map(String::len).sum::<usize>()
    }

    /// Reads input until it ends or an AUTH is complete, since a login changes `max_line`.
    pub fn feed(&mut self, input: &mut &[u8], max_line: usize, requests: &mut VecDeque<Request>) {
        while !input.is_empty() {
            let end = memchr::memchr(b'\n', input);
            let piece = &input[..end.unwrap_or(input.len())];
            *input = &input[end.map_or(input.len(), |end| end + 1)..];
            // One more for the CR of a CRLF.
            self.is_skipping |= self.line.len() + piece.len() > max_line + 1;
            if !self.is_skipping {
                self.line.extend_from_slice(piece);
            } else if self.started.is_none() {
                return requests.push_back(Request::UnknownVerb);
            }
            if end.is_some() {
                requests.extend(self.end_line(max_line));
                if matches!(requests.back(), Some(Request::Known(Verb::Auth, _) | Request::UnknownVerb)) {
                    return;
                }
            }
        }
    }

    /// The input has ended. Half a request must not be taken for a whole one, so only a bare verb may lack its break.
    pub fn finish(&mut self) -> Option<Request> {
        let cut_short =
            || Request::Invalid(Refusal::invalid("the input ended inside a request; end each line with a line break"));
        let request = if self.started.is_none() { self.end_line(usize::MAX) } else { None };
        request.or(self.started.take().map(|_| cut_short()))
    }

    fn end_line(&mut self, max_line: usize) -> Option<Request> {
        let mut bytes = std::mem::take(&mut self.line);
        bytes.pop_if(|last| *last == b'\r');
        let line = match std::mem::take(&mut self.is_skipping) || bytes.len() > max_line {
            true => Err(Refusal::new(RefusalKind::TooLarge, format!("a line is over {max_line} bytes"))),
            false => String::from_utf8(bytes).map_err(|_| Refusal::invalid("a line is not UTF-8")),
        };
        match &mut self.started {
            Some(started) => {
                started.missing -= 1;
                match (&mut started.arguments, line) {
                    (Ok(arguments), Ok(line)) => arguments.push(line),
                    (Ok(_), Err(refusal)) => started.arguments = Err(refusal),
                    (Err(_), _) => (),
                }
            }
            None => {
                let word = line.as_deref().unwrap_or("?").trim_start_matches('\u{feff}').trim();
                match VERBS.iter().find(|(_, name, _)| name.eq_ignore_ascii_case(word)) {
                    Some(&(verb, _, missing)) => {
                        self.started = Some(Started { verb, missing, arguments: Ok(Vec::new()) })
                    }
                    None if word.is_empty() => return None,
                    None => return Some(Request::UnknownVerb),
                }
            }
        }
        let Started { verb, arguments, .. } = self.started.take_if(|started| started.missing == 0)?;
        Some(arguments.map_or_else(Request::Invalid, |arguments| Request::Known(verb, arguments)))
    }
}

/// Appends bytes as one line's text.
pub fn escape(out: &mut String, bytes: &[u8]) {
    for chunk in bytes.utf8_chunks() {
        let mut rest = chunk.valid();
        while let Some(index) = memchr::memchr3(b'\n', b'\r', b'\\', rest.as_bytes()) {
            out.push_str(&rest[..index]);
            out.extend(char::from(rest.as_bytes()[index]).escape_default());
            rest = &rest[index + 1..];
        }
        out.push_str(rest);
        chunk.invalid().iter().for_each(|byte| _ = write!(out, "\\x{byte:02x}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(input: &[u8], piece: usize) -> Vec<Request> {
        let (mut parser, mut all) = (Parser::default(), Vec::new());
        for mut piece in input.chunks(piece) {
            while !piece.is_empty() && all.last() != Some(&Request::UnknownVerb) {
                let mut requests = VecDeque::new();
                parser.feed(&mut piece, 12, &mut requests);
                all.extend(requests);
            }
        }
        if all.last() != Some(&Request::UnknownVerb) {
            all.extend(parser.finish());
        }
        all
    }

    fn known(verb: Verb, arguments: &[&str]) -> Request {
        Request::Known(verb, arguments.iter().map(|text| text.to_string()).collect())
    }

    #[test]
    fn any_case_line_ending_and_split_reads_the_same() {
        let input = "\u{feff}auth\r\n\r\ntoken\r\n\r\n\nPush \n twelve byte\r\nbob\nget_topics".as_bytes();
        for piece in [1, 2, 7, 1000] {
            let expected = [
                known(Verb::Auth, &["", "token"]),
                known(Verb::Push, &[" twelve byte", "bob"]),
                known(Verb::GetTopics, &[]),
            ];
            assert_eq!(parse(input, piece), expected);
        }
    }

    #[test]
    fn a_bad_argument_spoils_only_its_own_request() {
        for piece in [1, 1000] {
            let requests = parse(b"PUSH\nthirteen byte\nbob\nPUSH\n\xff\nbob\nPOP\nbob\nPUSH\ntext\nbo", piece);
            let [Request::Invalid(long), Request::Invalid(binary), pop, Request::Invalid(cut)] = &requests[..] else {
                panic!()
            };
            assert_eq!((long.kind, pop), (RefusalKind::TooLarge, &known(Verb::Pop, &["bob"])));
            assert!(binary.reason.contains("UTF-8") && cut.reason.contains("ended inside"));
        }
    }

    #[test]
    fn an_unknown_or_endless_verb_ends_the_input() {
        assert_eq!(parse(b"POP bob\nQUIT\n", 1000), [Request::UnknownVerb]);
        assert_eq!(parse(&[b'x'; 100], 1), [Request::UnknownVerb]);
    }

    #[test]
    fn returned_text_stays_on_one_line() {
        let mut out = String::new();
        escape(&mut out, b"a\r\nb\\n \"\xc3\xbc\xff");
        assert_eq!(out, r#"a\r\nb\\n "ü\xff"#);
    }
}
