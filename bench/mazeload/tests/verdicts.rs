//! Runs the program against a plain server that is right, then wrong in one way at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

const CLIENTS: usize = 10;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Fault {
    None,
    ArrivalOrder,
    IgnoresUnfollow,
    AnnouncesUnfollow,
    DropsOneLine,
    RepeatsOneLine,
    ChangesOneByte,
    StripsCr,
    AddsTrailer,
    HangsUp,
    WaitsForEof,
}

fn serve(sources: TcpListener, users: TcpListener, fault: Fault) {
    let source = BufReader::new(sources.accept().unwrap().0);
    let mut sockets: BTreeMap<String, TcpStream> = BTreeMap::new();
    for socket in users.incoming().take(CLIENTS).map(Result::unwrap) {
        let mut id = String::new();
        BufReader::new(&socket).read_line(&mut id).unwrap();
        sockets.insert(id.trim().into(), socket);
    }
    let mut lines: Box<dyn Iterator<Item = Vec<u8>>> = Box::new(source.split(b'\n').map_while(Result::ok));
    if fault == Fault::WaitsForEof {
        lines = Box::new(lines.collect::<Vec<_>>().into_iter());
    }

    let mut followers: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    let mut held = BTreeMap::new();
    let (mut next, mut sent) = (1, 0);
    for line in lines {
        let line = String::from_utf8(line).unwrap() + "\n";
        let number: u64 = line.split('|').next().unwrap().parse().unwrap();
        let unordered = fault == Fault::ArrivalOrder;
        held.insert(if unordered { next } else { number }, line);
        while let Some(line) = held.remove(&next) {
            next += 1;
            let fields: Vec<&str> = line.trim().split('|').collect();
            let audience: Vec<String> = match fields[1..] {
                ["B"] => sockets.keys().cloned().collect(),
                ["P", _, to] => vec![to.into()],
                ["F", from, to] => {
                    followers.entry(to.into()).or_default().insert(from.into());
                    vec![to.into()]
                }
                ["U", from, to] => {
                    if fault != Fault::IgnoresUnfollow {
                        followers.entry(to.into()).or_default().remove(from);
                    }
                    Vec::from_iter((fault == Fault::AnnouncesUnfollow).then(|| to.into()))
                }
                ["S", from] => followers.get(from).into_iter().flatten().cloned().collect(),
                _ => panic!("malformed event {line:?}"),
            };
            for mut socket in audience.iter().filter_map(|user| sockets.get(user)) {
                sent += 1;
                let text = match (fault, sent) {
                    (Fault::DropsOneLine, 200) => String::new(),
                    (Fault::RepeatsOneLine, 200) => line.repeat(2),
                    (Fault::ChangesOneByte, 200) => line.replacen('|', "!", 1),
                    (Fault::HangsUp, 200) => return,
                    (Fault::StripsCr, _) => line.replace('\r', ""),
                    _ => line.clone(),
                };
                let _ = socket.write_all(text.as_bytes());
            }
        }
    }
    if fault == Fault::AddsTrailer {
        let _ = sockets.values().next().unwrap().write_all(b"x");
    }
}

fn mazeload(args: &str) -> (i32, String) {
    let program = env!("CARGO_BIN_EXE_mazeload");
    let out = Command::new(program).args(args.split_whitespace()).output();
    let out = out.unwrap();
    let line = String::from_utf8(out.stdout).unwrap();
    (out.status.code().unwrap(), line)
}

fn against(fault: Fault, extra: &str) -> (i32, String) {
    let [sources, users] = [(); 2].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
    let [source, client] = [&sources, &users].map(|l| l.local_addr().unwrap().port());
    thread::spawn(move || serve(sources, users, fault));
    mazeload(&format!(
        "--source-port {source} --client-port {client} --events 5000 \
         --clients {CLIENTS} --users 30 --settle-ms 0 --timeout 30 {extra}"
    ))
}

#[test]
fn a_right_server_passes() {
    for extra in ["", "--lf", "--hold-source", "--max-batch 5000 --seed 7"] {
        let (code, line) = against(Fault::None, extra);
        assert_eq!(code, 0, "{extra}: {line}");
        assert!(line.starts_with(r#"{"ok":true,"mismatches":0,"timed_out":false,"#));
    }
}

#[test]
fn one_bad_line_or_byte_is_one_mismatch() {
    use Fault::*;
    for fault in [DropsOneLine, RepeatsOneLine, ChangesOneByte, AddsTrailer] {
        let (code, line) = against(fault, "");
        assert_eq!(code, 1, "{fault:?}: {line}");
        assert!(line.contains(r#""mismatches":1,"#), "{fault:?}: {line}");
    }
}

#[test]
fn wrong_rules_fail_and_get_no_rate() {
    use Fault::*;
    for fault in [ArrivalOrder, IgnoresUnfollow, AnnouncesUnfollow, StripsCr, HangsUp] {
        let (code, line) = against(fault, "");
        assert_eq!(code, 1, "{fault:?}: {line}");
        assert!(line.contains(r#""timed_out":false"#), "{fault:?}: {line}");
        assert!(line.contains(r#""events_per_s":null"#), "{fault:?}: {line}");
    }
}

#[test]
fn a_silent_server_times_out() {
    let (code, line) = against(Fault::WaitsForEof, "--hold-source --timeout 1");
    assert_eq!(code, 1);
    assert!(line.contains(r#""timed_out":true"#), "{line}");
}

#[test]
fn bad_options_exit_with_2() {
    for args in ["--bogus", "--events", "--events 0", "--clients 5 --users 4"] {
        assert_eq!(mazeload(args), (2, String::new()), "{args}");
    }
}
