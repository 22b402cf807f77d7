//! Enough of AMQP 0-9-1 for a RabbitMQ quorum queue, with publisher confirms and consumer acknowledgements.

use crate::wire::Wire;
use crate::{Client, Options};
use anyhow::{Result, bail};

/// Class and method.
type Method = [u8; 2];
const START: Method = [10, 10];
const TUNE: Method = [10, 30];
const CONSUME_OK: Method = [60, 21];
const DELIVER: Method = [60, 60];
const ACK: Method = [60, 80];
const FRAME_MAX: u32 = 131_072;

pub struct Amqp {
    wire: Wire,
    queue: Vec<u8>,
    published: u64,
    confirmed: u64,
    delivered: Vec<Vec<u8>>,
    acknowledged: u64,
}

fn short(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

impl Amqp {
    pub fn new(mut wire: Wire, options: &Options, queue: String) -> Result<Self> {
        wire.put(&[b"AMQP\0\0\x09\x01"]);
        let queue = short(&queue);
        let mut amqp =
            Amqp { wire, queue: queue.clone(), published: 0, confirmed: 0, delivered: Vec::new(), acknowledged: 0 };
        let login = long(format!("\0{}\0{}", options.user, options.password).as_bytes());
        amqp.call(&[], START)?;
        amqp.call(&[([10, 11], &[&long(b""), &short("PLAIN"), &login, &short("en_US")])], TUNE)?;
        amqp.call(
            &[([10, 31], &[&[0, 1], &FRAME_MAX.to_be_bytes(), &[0, 0]]), ([10, 40], &[&short("/"), &[0, 0]])],
            [10, 41],
        )?;
        let quorum = long(&[short("x-queue-type"), b"S".into(), long(b"quorum")].concat());
        // Open a channel, declare a durable queue, ask for confirms, set the prefetch, and consume.
        let setup: &[(Method, &[&[u8]])] = &[
            ([20, 10], &[&[0]]),
            ([50, 10], &[&[0, 0], &queue, &[2], &quorum]),
            ([85, 10], &[&[0]]),
            ([60, 10], &[&[0; 4], &(options.batch as u16).to_be_bytes(), &[0]]),
            ([60, 20], &[&[0, 0], &queue, &[0, 0], &long(b"")]),
        ];
        amqp.call(setup, CONSUME_OK).map(|()| amqp)
    }

    fn call(&mut self, methods: &[(Method, &[&[u8]])], answer: Method) -> Result<()> {
        methods.iter().for_each(|(method, arguments)| self.method(*method, arguments));
        while self.read()? != answer {}
        Ok(())
    }

    fn method(&mut self, [class, method]: Method, arguments: &[&[u8]]) {
        self.frame(1, u8::from(class != 10), &[&[0, class, 0, method][..], &arguments.concat()].concat());
    }

    fn frame(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        self.wire.put(&[&[kind, 0, channel], &long(payload), &[0xce]]);
    }

    fn payload(&mut self) -> Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.wire.bytes(7)?[3..].try_into()?) as usize;
        let mut payload = self.wire.bytes(length + 1)?;
        payload.pop();
        Ok(payload)
    }

    fn read(&mut self) -> Result<Method> {
        let payload = self.payload()?;
        let method = [payload[1], payload[3]];
        match method {
            // A quorum queue confirms in order.
            ACK => self.confirmed = self.confirmed.max(u64::from_be_bytes(payload[4..12].try_into()?)),
            DELIVER => {
                let (size, mut body) = (u64::from_be_bytes(self.payload()?[4..12].try_into()?), Vec::new());
                while (body.len() as u64) < size {
                    body.append(&mut self.payload()?);
                }
                self.delivered.push(body);
            }
            [10, 50] | [20, 40] | [60, 120] => bail!("refused: {}", String::from_utf8_lossy(&payload)),
            _ => (),
        }
        Ok(method)
    }
}

impl Client for Amqp {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        for body in bodies {
            self.method([60, 40], &[&[0, 0, 0], &self.queue.clone(), &[0]]);
            // The one property says that it is persistent.
            self.frame(2, 1, &[&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), &[0x10, 0, 2]].concat());
            body.as_bytes().chunks(FRAME_MAX as usize - 8).for_each(|part| self.frame(3, 1, part));
        }
        self.published += bodies.len() as u64;
        while self.confirmed < self.published {
            self.read()?;
        }
        Ok(())
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        while self.delivered.len() < max {
            self.read()?;
        }
        self.acknowledged += max as u64;
        self.method(ACK, &[&self.acknowledged.to_be_bytes(), &[1]]);
        Ok(self.delivered.drain(..max).collect())
    }
}
