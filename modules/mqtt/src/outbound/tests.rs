use super::*;
use crate::codec::Version;
use crate::codec::encode::Dialect;
use messaging_core::bus::Budget;
use messaging_core::config::{Limits, Size};
use mqtt_proto::v5::Packet;

fn outbound(window: u16, buffer: u64) -> Outbound {
    let budget = Budget::new(&Limits { reader_buffer: Size(buffer), ..Limits::default() });
    Outbound::new(Wire::new(Dialect::of(Version::V5), 0), window, Allowance::new(budget))
}

fn queued(topic: &str, qos: Qos, source: Source) -> Queued {
    let message = Arc::new(Envelope::new(Message::new(topic, b"", qos), None));
    Queued::new(message, Delivery { qos, ..Delivery::default() }, source)
}

fn live(outbound: &mut Outbound, topic: &str, qos: Qos) {
    let message = Message { retain: true, ..Message::new(topic, b"", qos) };
    outbound.handle_live(&[message], &Matched { qos, ..Matched::default() });
}

/// Each packet as its topic or kind, and its packet id.
fn sent(outbound: &mut Outbound) -> Vec<(String, u16)> {
    let (bytes, mut packets) = (outbound.poll_chunk().unwrap_or_default().0, Vec::new());
    let mut rest = &bytes[..];
    while let Some(frame) = crate::codec::Frame::split(rest, usize::MAX).unwrap() {
        packets.push(match Packet::decode(rest).unwrap().unwrap() {
            Packet::Publish(it) => (it.topic_name.to_string(), it.qos_pid.pid().map_or(0, |pid| pid.value())),
            Packet::Pubrel(it) => ("PUBREL".into(), it.pid.value()),
            other => panic!("{other:?}"),
        });
        rest = &rest[frame.size..];
    }
    packets
}

fn topics(outbound: &mut Outbound) -> Vec<String> {
    sent(outbound).into_iter().map(|(topic, _)| topic).collect()
}

#[test]
fn a_packet_id_is_reused_only_after_the_end_of_its_exchange_is_committed() {
    let mut outbound = outbound(10, 1 << 20);
    for (id, topic) in [(4, "first"), (4 + 32_768, "second")] {
        outbound.handle_entry(id, queued(topic, Qos::ExactlyOnce, Source::Backlog(id)));
    }
    assert_eq!(sent(&mut outbound), [("first".into(), 5)]);
    outbound.handle_ack(AckKind::PubRec, 5, Reason::SUCCESS).unwrap();
    assert!(matches!(outbound.poll_progress()[..], [Progress::Received(4)]));
    assert_eq!(sent(&mut outbound), []);
    outbound.handle_commit(4);
    assert_eq!(sent(&mut outbound), [("PUBREL".into(), 5)]);
    outbound.handle_ack(AckKind::PubComp, 5, Reason::SUCCESS).unwrap();
    assert_eq!(sent(&mut outbound), []);
    outbound.handle_commit(4);
    assert_eq!(sent(&mut outbound), [("second".into(), 5)]);
    assert_eq!(outbound.handle_ack(AckKind::PubAck, 5, Reason::SUCCESS).unwrap_err().reason(), Reason::PROTOCOL_ERROR);
}

#[test]
fn one_message_that_is_never_acknowledged_keeps_its_id_and_stops_no_other() {
    let mut outbound = outbound(2, 1 << 20);
    live(&mut outbound, "stuck", Qos::AtLeastOnce);
    let stuck = sent(&mut outbound)[0].1;
    for _ in 0..70_000 {
        live(&mut outbound, "next", Qos::AtLeastOnce);
        let packet_id = sent(&mut outbound)[0].1;
        assert_ne!(packet_id, stuck);
        outbound.handle_ack(AckKind::PubAck, packet_id, Reason::SUCCESS).unwrap();
    }
}

#[test]
fn past_the_bound_qos_0_is_dropped_and_qos_1_closes() {
    let mut outbound = outbound(10, 12);
    (0..5).for_each(|_| live(&mut outbound, "a", Qos::AtMostOnce));
    assert_eq!((outbound.dropped, outbound.fault.is_some()), (3, false));
    live(&mut outbound, "a", Qos::AtLeastOnce);
    assert_eq!(outbound.fault.unwrap().reason(), Reason::QUOTA_EXCEEDED);
}

#[test]
fn a_session_that_falls_behind_asks_for_the_page_after_what_it_has() {
    let mut outbound = outbound(1, 1 << 20);
    (1..=20_000)
        .for_each(|id| outbound.handle_entry(id, queued(&id.to_string(), Qos::AtLeastOnce, Source::Backlog(id))));
    assert!(outbound.buffered() < 2 * BACKLOG_WAITING_BYTES);
    let (mut last, mut requests) = (0, Vec::new());
    while let [(topic, packet_id)] = &sent(&mut outbound)[..] {
        last += 1;
        assert_eq!(*topic, last.to_string());
        outbound.handle_ack(AckKind::PubAck, *packet_id, Reason::SUCCESS).unwrap();
        requests.extend(outbound.poll_page_request());
    }
    assert!(last < 20_000 && requests == [last]);
}

#[test]
fn live_messages_follow_the_page_being_read_and_stand_in_for_later_ones() {
    let mut outbound = outbound(10, 1 << 20);
    outbound.begin_replay();
    assert!(outbound.hold_for_replay());
    live(&mut outbound, "z", Qos::AtMostOnce);
    assert!(topics(&mut outbound).is_empty());
    outbound.handle_replay_page(vec![queued("a", Qos::AtMostOnce, Source::Live)], false);
    assert_eq!(topics(&mut outbound), ["a", "z"]);
    let mut page = ["y", "z"].map(|topic| Envelope::new(Message::new(topic, b"old", Qos::AtMostOnce), None)).into();
    outbound.remove_seen(&mut page);
    assert_eq!(Vec::from_iter(page.iter().map(Envelope::topic)), ["y"]);
}
