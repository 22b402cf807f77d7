//! The records of the journal: what one commit did to the backlogs, packed into one row.

use crate::outbound::Delivery;
use bytes::{Buf, BufMut};
use messaging_core::StoreError;
use messaging_core::bus::{Envelope, Qos};
use std::sync::Arc;

/// A backlog's id and the id of an entry in it.
pub type Key = (i64, i64);

const MESSAGE: u8 = 1;
/// An entry for the message before it.
const ADD: u8 = 2;
const RELEASE: u8 = 3;
const REMOVE: u8 = 4;
const DISCARD: u8 = 5;

#[derive(Clone)]
pub enum Record {
    Add(Key, Arc<Envelope>, Delivery),
    /// The client answered a QoS 2 entry with PUBREC.
    Release(Key),
    Remove(Key),
    /// A whole backlog ended.
    Discard(i64),
}

#[derive(Default)]
pub struct Journal {
    bytes: Vec<u8>,
    last_message: i64,
    pub records: usize,
}

impl Journal {
    pub fn append(&mut self, record: &Record) {
        let out = &mut self.bytes;
        let (tag, (backlog, id)) = match record {
            Record::Add(key, message, _) => {
                if std::mem::replace(&mut self.last_message, message.id()) != message.id() {
                    out.put_u8(MESSAGE);
                    out.put_i64(message.id());
                    message.view().encode(out);
                }
                (ADD, *key)
            }
            Record::Release(key) => (RELEASE, *key),
            Record::Remove(key) => (REMOVE, *key),
            Record::Discard(backlog) => (DISCARD, (*backlog, 0)),
        };
        out.put_u8(tag);
        out.put_i64(backlog);
        out.put_i64(id);
        if let Record::Add(.., delivery) = record {
            out.put_u8(delivery.qos as u8);
            put_delivery(out, delivery);
        }
        self.records += 1;
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

pub fn decode(mut input: &[u8]) -> Result<Vec<Record>, StoreError> {
    let (mut records, mut message) = (Vec::new(), None);
    while input.has_remaining() {
        let (tag, first) = (input.try_get_u8()?, input.try_get_i64()?);
        if tag == MESSAGE {
            message = Some(Arc::new(Envelope::decode(&mut input)?.with_id(first)));
            continue;
        }
        let key = (first, input.try_get_i64()?);
        records.push(match (tag, &message) {
            (ADD, Some(message)) => {
                Record::Add(key, message.clone(), get_delivery(input.try_get_u8()?.into(), &mut input)?)
            }
            (RELEASE, _) => Record::Release(key),
            (REMOVE, _) => Record::Remove(key),
            (DISCARD, _) => Record::Discard(first),
            _ => return Err(StoreError::new("the journal of the MQTT backlogs is damaged")),
        });
    }
    Ok(records)
}

/// All but the QoS, which has a column of its own. The top bit of a subscription identifier is free, and says
/// that another follows.
pub fn put_delivery(out: &mut Vec<u8>, delivery: &Delivery) {
    let count = delivery.identifiers.len();
    out.put_u8(u8::from(delivery.retain) | u8::from(count > 0) << 1);
    for (index, identifier) in delivery.identifiers.iter().enumerate() {
        out.put_u32(identifier | u32::from(index + 1 < count) << 31);
    }
}

pub fn get_delivery(qos: i64, input: &mut &[u8]) -> Result<Delivery, StoreError> {
    let qos = Qos::from_number(qos as u8).ok_or_else(|| StoreError::new("a backlog entry is damaged"))?;
    let flags = input.try_get_u8()?;
    let (mut delivery, mut more) = (Delivery { qos, retain: flags & 1 != 0, ..Delivery::default() }, flags & 2 != 0);
    while more {
        let word = input.try_get_u32()?;
        more = word >> 31 != 0;
        delivery.identifiers.push(word & !(1 << 31));
    }
    Ok(delivery)
}

#[cfg(test)]
mod tests {
    use super::*;
    use messaging_core::bus::Message;

    #[test]
    fn a_message_for_two_backlogs_is_written_once_and_reads_back() {
        let message = Arc::new(Envelope::new(Message::new("t", b"payload", Qos::ExactlyOnce), None).with_id(9));
        let delivery = Delivery { qos: Qos::AtLeastOnce, retain: true, identifiers: [268_435_455, 1][..].into() };
        let mut journal = Journal::default();
        journal.append(&Record::Add((1, 9), message.clone(), delivery.clone()));
        journal.append(&Record::Add((2, 9), message.clone(), Delivery::default()));
        [Record::Release((2, 9)), Record::Remove((1, 9)), Record::Discard(2)].iter().for_each(|r| journal.append(r));
        let bytes = journal.into_bytes();
        assert_eq!(bytes.windows(7).filter(|window| window == b"payload").count(), 1);

        let records = decode(&bytes).unwrap();
        let [Record::Add((1, 9), first, how), Record::Add((2, 9), second, _), rest @ ..] = &records[..] else {
            panic!()
        };
        assert_eq!((first.view(), second.id(), how), (message.view(), 9, &delivery));
        assert!(matches!(rest, [Record::Release((2, 9)), Record::Remove((1, 9)), Record::Discard(2)]));
        assert!(decode(&bytes[..bytes.len() - 1]).is_err());
    }
}
