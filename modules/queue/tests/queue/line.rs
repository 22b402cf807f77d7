use crate::start;
use messaging_testkit::{Target, patiently};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const CONFIG: &str = "queue.line.listen = '127.0.0.1:0'\nqueue.line.max_line_size = '8KiB'\nqueue.mailbox_limit = 2";

struct Terminal(BufReader<TcpStream>);

impl Terminal {
    async fn open(daemon: &Target) -> Self {
        Terminal(BufReader::new(TcpStream::connect(daemon.address("queue.line")).await.unwrap()))
    }

    async fn of_new_member(daemon: &Target, name: &str) -> Self {
        let (mut terminal, token) = (Terminal::open(daemon).await, daemon.add_user(name, "member").await);
        terminal.exchange(&format!("AUTH\n{name}\n{token}\n"), &["OK"]).await;
        terminal
    }

    /// A `*` in a reply stands for any text, and an empty reply for the end of the connection.
    async fn exchange(&mut self, input: &str, replies: &[&str]) {
        self.0.write_all(input.as_bytes()).await.unwrap();
        for expected in replies {
            let mut line = String::new();
            patiently("a reply", self.0.read_line(&mut line)).await.unwrap();
            let line = line.trim_end_matches('\n');
            let fits = |(start, end)| line.starts_with(start) && line.ends_with(end);
            assert!(expected.split_once('*').map_or(line == *expected, fits), "{line:?} is not {expected:?}");
        }
    }
}

#[tokio::test]
async fn every_verb_works_pipelined_in_any_case_and_with_either_line_ending() {
    let daemon = start(CONFIG).await;
    let (mut ann, mut bob) =
        (Terminal::of_new_member(&daemon, "ann").await, Terminal::of_new_member(&daemon, "bob").await);
    ann.exchange("add_topic\r\nnews\r\n\r\nGet_Topics\r\nSUBSCRIBE\nnews\n", &["OK", "OK 1", "news", "OK"]).await;
    bob.exchange("ADD_POST\nnews\na\\b\n5\nGET_POSTS\nnews\n", &["OK *", "OK 1", "* a\\\\b"]).await;
    ann.exchange("", &["POST news * a\\\\b"]).await;
    daemon.mailbox("ann").send(&["two\nlines"]).await;
    bob.exchange("PUSH\nQUIT\nann\nPUSH\nthird\nann\nQUIT\n", &["OK *", "ERR full *", ""]).await;
    ann.exchange(&"POP\nann\n".repeat(4), &["OK two\\nlines", "OK QUIT", "EMPTY", "EMPTY"]).await;
}

#[tokio::test]
async fn a_bad_request_is_answered_in_its_place_and_only_an_unknown_verb_closes() {
    let daemon = start(CONFIG).await;
    let input = "GET_TOPICS\nAUTH\nadmin\nwrong\nPOP\nadmin\n";
    Terminal::open(&daemon).await.exchange(input, &["ERR unauthorized *"; 3]).await;
    let mut ann = Terminal::of_new_member(&daemon, "ann").await;
    ann.exchange("ADD_TOPIC\nt\nADD_POST\nt\nx\nsoon\n", &["OK", "ERR invalid *no number"]).await;
    ann.exchange("GET_POSTS\ntypo\nPUSH\nx\nnobody\n", &["ERR not_found *"; 2]).await;
    ann.exchange("POP\nadmin\nPOP\n$queue/q\nPUSH\nx\n$queue/q\n", &["ERR forbidden *"; 3]).await;
    ann.exchange(&format!("PUSH\n{}\nann\n", "x".repeat(9000)), &["ERR too_large *8192 bytes"]).await;
    ann.exchange("POP\nann\nGET_POSTS\nt\nHELLO\nGET_TOPICS\n", &["EMPTY", "OK 0", "ERR unknown_verb *", ""]).await;
}
