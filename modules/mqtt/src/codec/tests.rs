use super::encode::Dialect;
use super::*;
use messaging_core::bus::Qos;
use mqtt_proto::{QosPid, v3, v5};
use proptest::prelude::*;

fn decode(bytes: &[u8], version: Version) -> Result<Option<Packet<'_>>, Fault> {
    Frame::split(bytes, 1 << 20)?.map(|frame| Packet::decode(frame, version)).transpose()
}

#[test]
fn malformed_packets_give_their_reason_code() {
    use Version::{V5, V311};
    let cases: &[(Version, &[u8], u8, &str)] = &[
        (V311, b"\x00\x00", 0x81, "reserved type"),
        (V311, b"\xf0\x00", 0x81, "reserved type"),
        (V5, b"\xf0\x00", 0x82, "AUTH"),
        (V5, b"\x10\x00", 0x82, "second CONNECT"),
        (V5, b"\xd0\x00", 0x82, "only a server"),
        (V5, b"\xc1\x00", 0x81, "reserved flags"),
        (V5, b"\xc0\x01\x00", 0x81, "after its last field"),
        (V5, b"\xc0\x80\x00", 0x81, "shortest form"),
        (V5, b"\x30\xff\xff\xff\xff\x01", 0x81, "more than four bytes"),
        (V5, b"\x30\xff\xff\xff\x7f", 0x95, "max_packet_size"),
        (V311, b"\x36\x05\x00\x01a\x00\x01", 0x81, "QoS 3"),
        (V311, b"\x38\x03\x00\x01a", 0x81, "DUP"),
        (V311, b"\x30\x03\x00\x05a", 0x81, "inside its topic"),
        (V311, b"\x30\x03\x00\x01\xff", 0x81, "not UTF-8"),
        (V311, b"\x30\x05\x00\x03\xed\xa0\x80", 0x81, "not UTF-8"),
        (V311, b"\x30\x02\x00\x00", 0x82, "empty topic"),
        (V311, b"\x32\x05\x00\x01a\x00\x00", 0x82, "identifier is zero"),
        (V5, b"\x30\x08\x00\x01a\x04\x01\x01\x01\x01", 0x82, "twice"),
        (V5, b"\x30\x06\x00\x01a\x02\x01\x02", 0x82, "cannot be 2"),
        (V5, b"\x30\x06\x00\x01a\x02\x0b\x01", 0x82, "subscription identifier"),
        (V5, b"\x30\x06\x00\x01a\x02\x17\x01", 0x81, "does not belong"),
        (V5, b"\x30\x05\x00\x01a\x01\xff", 0x81, "does not belong"),
        (V5, b"\x30\x08\x00\x01a\x04\x08\x00\x01#", 0x82, "response topic"),
        (V5, b"\x30\x08\x00\x01a\x04\x03\x00\x01\x00", 0x81, "NUL"),
        (V5, b"\x30\x04\x00\x01a\x09", 0x81, "inside its properties"),
        (V311, b"\x40\x03\x00\x01\x00", 0x81, "after its last field"),
        (V5, b"\x40\x03\x00\x01\x92", 0x82, "reason code"),
        (V5, b"\x60\x02\x00\x01", 0x81, "reserved flags"),
        (V311, b"\x80\x06\x00\x01\x00\x01a\x00", 0x81, "reserved flags"),
        (V311, b"\x82\x02\x00\x01", 0x82, "no filter"),
        (V311, b"\x82\x06\x00\x01\x00\x01a\x04", 0x81, "reserved option bits"),
        (V311, b"\x82\x06\x00\x01\x00\x01a\x03", 0x82, "QoS 3"),
        (V311, b"\x82\x07\x00\x01\x00\x02a#\x00", 0x8f, "whole level"),
        (V5, b"\x82\x07\x00\x01\x00\x00\x01a\x30", 0x82, "retain handling"),
        (V5, b"\x82\x09\x00\x01\x02\x0b\x00\x00\x01a\x00", 0x82, "cannot be 0"),
        (V5, b"\x82\x10\x00\x01\x00\x00\x0a$share/g/a\x04", 0x82, "No Local"),
        (V5, b"\x82\x10\x00\x01\x00\x00\x0a$share/+/a\x00", 0x8f, "$share/NAME/FILTER"),
        (V5, b"\x82\x0e\x00\x01\x00\x00\x08$share/g\x00", 0x8f, "$share/NAME/FILTER"),
        (V311, b"\xa2\x02\x00\x01", 0x82, "no filter"),
        (V311, b"\xe0\x01\x00", 0x81, "after its last field"),
        (V5, b"\xe0\x01\x8e", 0x82, "reason code"),
    ];
    for (version, bytes, code, cause) in cases {
        let fault = decode(bytes, *version).expect_err(cause);
        assert!(fault.reason().0 == *code && fault.cause().contains(cause), "{bytes:x?} gave {fault:?}");
    }
}

#[test]
fn malformed_connects_give_their_reason_code() {
    let cases: &[(&[u8], u8, &str)] = &[
        (b"\x00\x04MQTX\x04\x02\0\0\0\0", 0x81, "protocol name"),
        (b"\x00\x04MQTT\x06\x02\0\0\0\0", 0x84, "level 6"),
        (b"\x00\x04MQTT\x04\x03\0\0\0\0", 0x81, "reserved flag"),
        (b"\x00\x04MQTT\x04\x22\0\0\0\0", 0x81, "no will"),
        (b"\x00\x04MQTT\x04\x1e\0\0\0\0\0\x01a\0\0", 0x81, "QoS is 3"),
        (b"\x00\x04MQTT\x04\x06\0\0\0\0\0\x01#\0\0", 0x90, "bad will"),
        (b"\x00\x04MQTT\x04\x42\0\0\0\0\0\0", 0x81, "no user name"),
        (b"\x00\x04MQTT\x04\x82\0\0\0\0", 0x81, "inside its user name"),
        (b"\x00\x04MQTT\x04\x02\0\0\0\x01\0", 0x81, "NUL"),
        (b"\x00\x04MQTT\x04\x02\0\0\0\0x", 0x81, "after its last field"),
        (b"\x00\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\0", 0x82, "cannot be 0"),
        (b"\x00\x04MQTT\x05\x02\0\0\x04\x15\0\x01x\0\0", 0x8c, "password or a token"),
        (b"\x00\x04MQTT\x05\x02\0\0\x03\x16\0\0\0\0", 0x82, "no method"),
    ];
    for (body, code, cause) in cases {
        let fault = Connect::decode(body).expect_err(cause);
        assert!(fault.reason().0 == *code && fault.cause().contains(cause), "{body:x?} gave {fault:?}");
    }
}

#[test]
fn short_and_unusual_forms_are_taken() {
    for bytes in [&b"\xe0\x00"[..], b"\xe0\x01\x00", b"\xe0\x02\x00\x00"] {
        assert_eq!(
            decode(bytes, Version::V5),
            Ok(Some(Packet::Disconnect { reason: Reason::SUCCESS, session_expiry: None }))
        );
    }
    assert!(matches!(decode(b"\x6a\x02\x00\x01", Version::V31), Ok(Some(Packet::Ack { kind: AckKind::PubRel, .. }))));
    let bridge = Connect::decode(b"\x00\x06MQIsdp\x83\xc0\0\x3c\0\x01b\0\x01u\0\x02\xff\0").unwrap();
    assert_eq!((bridge.version, bridge.is_bridge, bridge.password), (Version::V31, true, Some(&[0xff, 0][..])));
}

#[test]
fn a_reason_string_never_makes_a_packet_too_large() {
    let fault = Fault::protocol("a cause of some length");
    for max_packet_size in 6..60 {
        let (dialect, mut out) = (Dialect { max_packet_size, ..Dialect::of(Version::V5) }, Vec::new());
        dialect.negative_ack(&mut out, AckKind::PubAck, 1, &fault);
        assert!(out.len() <= max_packet_size as usize);
    }
}

fn any_publish() -> impl Strategy<Value = v5::Publish> {
    let properties = (
        any::<(Option<u32>, Option<u16>)>(),
        prop::option::of("[a-zü/]{0,200}"),
        prop::option::of(prop::collection::vec(any::<u8>(), 0..20)),
        prop::collection::vec(("[a-z]{0,5}", "[a-zü]{0,5}"), 0..3),
    );
    let payload = prop_oneof![0..300usize, 16_300..16_400usize].prop_map(|length| vec![7; length]);
    ("[a-zü/]{1,40}", payload, 0..3usize, 1..=u16::MAX, any::<bool>(), properties).prop_map(
        |(topic, payload, qos, id, retain, ((expiry, alias), content_type, correlation, users))| {
            let id = id.try_into().unwrap();
            let qos_pid = [QosPid::Level0, QosPid::Level1(id), QosPid::Level2(id)][qos];
            let user = |(name, value): (String, String)| v5::UserProperty { name: name.into(), value: value.into() };
            let properties = v5::PublishProperties {
                message_expiry_interval: expiry,
                topic_alias: alias,
                content_type: content_type.map(Into::into),
                correlation_data: correlation.map(Into::into),
                user_properties: users.into_iter().map(user).collect(),
                ..Default::default()
            };
            v5::Publish {
                retain,
                properties,
                ..v5::Publish::new(qos_pid, topic.as_str().try_into().unwrap(), payload.into())
            }
        },
    )
}

proptest! {
    #[test]
    fn a_publish_passes_through_both_codecs_unchanged(original in any_publish(), identifier in 1..1u32 << 28) {
        let bytes = v5::Packet::from(original.clone()).encode().unwrap();
        let bytes = bytes.as_ref();
        prop_assert_eq!(decode(&bytes[..bytes.len() - 1], Version::V5), Ok(None));
        let Ok(Some(Packet::Publish(read))) = decode(bytes, Version::V5) else { panic!() };
        let Publish { topic, qos, retain, packet_id, topic_alias, expiry_interval, properties, payload } = read;
        let (properties, identifiers) = (&travelling_properties(properties), &[identifier]);
        let packet = encode::Publish {
            topic, qos, retain, duplicate: false, packet_id, topic_alias, expiry_interval, identifiers, properties, payload,
        };

        let (mut new, mut old, mut expected) = (Vec::new(), Vec::new(), original.clone());
        packet.encode(Version::V5, &mut new);
        packet.encode(Version::V311, &mut old);
        prop_assert_eq!([new.len(), old.len()], [packet.size(Version::V5), packet.size(Version::V311)]);
        expected.properties.subscription_id = Some(identifier.try_into().unwrap());
        prop_assert_eq!(v5::Packet::decode(&new).unwrap(), Some(expected.into()));
        let Ok(Some(v3::Packet::Publish(old))) = v3::Packet::decode(&old) else { panic!() };
        prop_assert_eq!((old.topic_name, old.qos_pid, old.payload), (original.topic_name, original.qos_pid, original.payload));
        prop_assert_eq!(qos == Qos::AtMostOnce, packet_id == 0);
    }

    #[test]
    fn damaged_bytes_never_panic(original in any_publish(), damage in any::<[(u8, u8); 3]>(), first_byte: u8) {
        let mut bytes = v5::Packet::from(original).encode().unwrap().as_ref().to_vec();
        for (index, value) in damage {
            let index = usize::from(index) % bytes.len();
            bytes[index] = value;
        }
        for (first_byte, version) in [(bytes[0], Version::V5), (first_byte, Version::V5), (first_byte, Version::V31)] {
            bytes[0] = first_byte;
            prop_assert!(decode(&bytes, version).err().is_none_or(|fault| fault.reason().is_error()));
        }
        let connect = [b"\0\x04MQTT\x05", &bytes[..]].concat();
        prop_assert!(Connect::decode(&connect).err().is_none_or(|fault| fault.reason().is_error()));
    }
}
