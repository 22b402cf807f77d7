//! An MQTT 5 client that both publishes jobs and works on them.

use crate::wire::Wire;
use crate::{Client, Options};
use anyhow::{Result, bail};
use std::collections::VecDeque;

pub struct Mqtt {
    wire: Wire,
    topic: Vec<u8>,
    /// Packet id and body.
    delivered: VecDeque<([u8; 2], Vec<u8>)>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn variable(mut next_byte: impl FnMut() -> Result<u8>) -> Result<usize> {
    let mut value = 0;
    for shift in (0..28).step_by(7) {
        let byte = next_byte()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Ok(value)
}

impl Mqtt {
    pub fn new(wire: Wire, options: &Options, queue: &str) -> Result<Self> {
        let mut mqtt = Mqtt { wire, topic: string(&format!("$queue/{queue}")), delivered: VecDeque::new() };
        let [high, low] = (options.batch as u16).to_be_bytes();
        let login = [string(queue), string(&options.user), string(&options.password)].concat();
        // The one property is the Receive Maximum, which asks for a batch at once.
        mqtt.packet(0x10, &[&string("MQTT"), &[5, 0xc2, 0, 0, 3, 0x21, high, low], &login]);
        mqtt.packet(0x82, &[&[0, 1, 0], &mqtt.topic.clone(), &[1]]);
        while mqtt.read()? != 0x90 {}
        Ok(mqtt)
    }

    fn packet(&mut self, first_byte: u8, parts: &[&[u8]]) {
        let mut length: usize = parts.iter().map(|part| part.len()).sum();
        self.wire.out.push(first_byte);
        while length >= 0x80 {
            self.wire.out.push(length as u8 | 0x80);
            length >>= 7;
        }
        self.wire.out.push(length as u8);
        self.wire.put(parts);
    }

    /// Reads one packet, and returns its first byte.
    fn read(&mut self) -> Result<u8> {
        let first_byte = self.wire.bytes(1)?[0];
        let length = variable(|| Ok(self.wire.bytes(1)?[0]))?;
        match (first_byte, &self.wire.bytes(length)?[..]) {
            (0x32, body) => {
                let (packet_id, mut rest) = body[self.topic.len()..].split_at(2);
                let properties = variable(|| Ok(*rest.split_off_first().unwrap_or(&0)))?;
                self.delivered.push_back((packet_id.try_into()?, rest[properties..].into()));
            }
            (0x20, [_, 0, ..]) | (0x40, [_, _]) | (0x90, [.., 1]) => (),
            (_, body) => bail!("refused: {first_byte:#x} {}", String::from_utf8_lossy(body)),
        }
        Ok(first_byte)
    }
}

impl Client for Mqtt {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        let topic = self.topic.clone();
        for (packet_id, body) in (1u16..).zip(bodies) {
            self.packet(0x32, &[&topic, &packet_id.to_be_bytes(), &[0], body.as_bytes()]);
        }
        for _ in bodies {
            while self.read()? != 0x40 {}
        }
        Ok(())
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        while self.delivered.len() < max {
            self.read()?;
        }
        let (packet_ids, bodies): (Vec<_>, _) = self.delivered.drain(..max).unzip();
        packet_ids.iter().for_each(|packet_id| self.packet(0x40, &[packet_id]));
        Ok(bodies)
    }
}
