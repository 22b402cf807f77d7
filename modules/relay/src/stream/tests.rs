use super::engine::{Engine, Limits, Sink};
use super::graph::Graph;
use proptest::prelude::*;
use std::collections::BTreeSet;

const USERS: u64 = 6;
/// The others are not connected.
const CONNECTED: usize = 4;
const LIMITS: Limits = Limits { waiting_events: usize::MAX, edges: usize::MAX };

#[derive(Debug, Default, PartialEq)]
struct Received([String; CONNECTED]);

impl Sink for Received {
    fn deliver(&mut self, user: u64, line: &[u8]) {
        self.0.iter_mut().skip(user as usize).take(1).for_each(|lines| lines.push_str(str::from_utf8(line).unwrap()));
    }

    fn deliver_to_all(&mut self, line: &[u8]) -> usize {
        (0..CONNECTED).map(|user| self.deliver(user as u64, line)).count()
    }
}

fn engine() -> Engine {
    Engine::new(1, Graph::default(), Default::default())
}

fn feed(engine: &mut Engine, mut input: &[u8], received: &mut Received) {
    while engine.advance(&mut input, LIMITS, received).unwrap() {}
}

/// A letter, two users, whether it ends in CRLF, how late it comes, and whether it comes twice.
type Plan = (char, u64, u64, bool, usize, bool);

fn line(sequence: usize, &(letter, from, to, crlf, ..): &Plan) -> String {
    let fields = match letter {
        'B' => String::new(),
        'S' => format!("|{from}"),
        _ => format!("|{from}|{to}"),
    };
    format!("{sequence}|{letter}{fields}{}", if crlf { "\r\n" } else { "\n" })
}

/// One event after the other, up to the first that has not come.
fn model(plans: &[Plan], have_come: &BTreeSet<usize>) -> Received {
    let (mut edges, mut received) = (BTreeSet::new(), Received::default());
    for (sequence, plan @ &(letter, from, to, ..)) in
        (1..).zip(plans).take_while(|(sequence, _)| have_come.contains(sequence))
    {
        match letter {
            'F' => drop(edges.insert((from, to))),
            'U' => drop(edges.remove(&(from, to))),
            _ => (),
        }
        for user in 0..USERS {
            if letter == 'B'
                || ("FP".contains(letter) && user == to)
                || (letter == 'S' && edges.contains(&(user, from)))
            {
                received.deliver(user, line(sequence, plan).as_bytes());
            }
        }
    }
    received
}

fn plans() -> impl Strategy<Value = Vec<Plan>> {
    let lateness = prop_oneof![200 => 0..20usize, 1 => 0..3000usize];
    let plan = (
        prop::sample::select(&['F', 'F', 'U', 'P', 'S', 'S', 'B', 'X'][..]),
        0..USERS,
        0..USERS,
        any::<bool>(),
        lateness,
        prop::bool::weighted(0.1),
    );
    prop_oneof![prop::collection::vec(plan.clone(), 0..40), prop::collection::vec(plan, 0..2500)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn agrees_with_a_sequential_model_at_every_point(plans in plans(), piece in 1..200usize, pause in 0.0..1.0f64) {
        let copies = (1..).zip(&plans).flat_map(|(sequence, plan)| (0..=usize::from(plan.5)).map(move |copy| (sequence + plan.4 + copy * 700, sequence)));
        let order = Vec::from_iter(BTreeSet::from_iter(copies).into_iter().map(|(_, sequence)| sequence));
        let (mut engine, mut received, mut have_come) = (engine(), Received::default(), BTreeSet::new());
        let (first, second) = order.split_at((order.len() as f64 * pause) as usize);
        for part in [first, second] {
            let text: String = part.iter().map(|&sequence| line(sequence, &plans[sequence - 1])).collect();
            text.as_bytes().chunks(piece).for_each(|piece| feed(&mut engine, piece, &mut received));
            have_come.extend(part);
            prop_assert_eq!(&received, &model(&plans, &have_come));
        }
        prop_assert_eq!((engine.counts.repeated_events as usize, engine.sequencer.waiting()), (order.len() - plans.len(), 0));
    }
}

#[test]
fn marks_blank_lines_and_nonsense_stall_nothing() {
    let (mut engine, mut received, most) = (engine(), Received::default(), u64::MAX);
    let long = "9".repeat(100_000);
    let input = format!(
        "\u{feff}1|p|{most}|0\r\n\r\nnonsense\n2|P|1|{long}\n3|P|1|0|4\n4|P|-1|0\n0|B\n{long}|B\n5\n7|B\n6|S|1\n8|P|1|0"
    );
    feed(&mut engine, input.as_bytes(), &mut received);
    engine.end_stream();
    assert_eq!(received.0[0], format!("1|p|{most}|0\r\n7|B\n"));
    assert_eq!((engine.counts.malformed_lines, engine.sequencer.next()), (8, 8));
}

#[test]
fn skipping_passes_one_gap_and_a_late_event_is_a_repeat() {
    let (mut engine, mut received) = (engine(), Received::default());
    for input in ["5000|B\n3|B\n", "", "1|B\n", ""] {
        feed(&mut engine, input.as_bytes(), &mut received);
        if input.len() > 4 || input.starts_with('1') {
            engine.skip_gap();
        }
    }
    assert_eq!(
        (received.0[0].as_str(), engine.counts.skipped_events, engine.counts.repeated_events),
        ("3|B\n5000|B\n", 4998, 1)
    );
}
