//! A server's side of WebSocket frames (RFC 6455, section 5), without I/O.
//!
//! Payloads are passed on as they arrive. The library would buffer each frame whole, and keep that memory.

use std::io::{self, Cursor};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

const MAX_HEAD_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;
/// A client that pings and does not read gets no more pongs past this.
const MAX_UNSENT_BYTES: usize = 256 << 10;

struct Frame {
    opcode: OpCode,
    missing: u64,
    /// Turned so that it starts at the next byte.
    mask: [u8; 4],
}

#[derive(Default)]
pub struct Framing {
    frame: Option<Frame>,
    /// As much of a head, or of a control frame's payload, as has come.
    pending: Vec<u8>,
    is_in_message: bool,
    has_sent_close: bool,
    /// Why nothing more is read: the client has closed, or broken the protocol.
    pub end: Option<Result<(), &'static str>>,
    /// Whole frames for the client.
    pub unsent: Vec<u8>,
}

impl Framing {
    /// Moves the binary payloads in `input` to its front, and returns their size.
    pub fn handle_input(&mut self, input: &mut [u8]) -> usize {
        let (mut read, mut written) = (0, 0);
        while read < input.len() && self.end.is_none() {
            match &mut self.frame {
                None => read += self.read_head(&input[read..]),
                Some(Frame { opcode, missing, mask }) => {
                    let piece = read..read + (input.len() - read).min((*missing).try_into().unwrap_or(usize::MAX));
                    unmask(&mut input[piece.clone()], mask);
                    (read, *missing) = (piece.end, *missing - piece.len() as u64);
                    if let OpCode::Data(_) = opcode {
                        input.copy_within(piece.clone(), written);
                        written += piece.len();
                    } else {
                        self.pending.extend_from_slice(&input[piece]);
                    }
                }
            }
            if let Some(Frame { opcode: OpCode::Control(kind), .. }) = self.frame.take_if(|frame| frame.missing == 0) {
                self.handle_control(kind);
            }
        }
        written
    }

    /// Returns how many bytes it has used.
    fn read_head(&mut self, input: &[u8]) -> usize {
        let before = self.pending.len();
        self.pending.extend_from_slice(&input[..input.len().min(MAX_HEAD_BYTES - before)]);
        let mut cursor = Cursor::new(&self.pending);
        let (head, size) = (FrameHeader::parse(&mut cursor).transpose(), cursor.position() as usize);
        let Some(head) = head else { return input.len() };
        match head.map_err(|_| "a frame's head is malformed").and_then(|(head, length)| self.begin(&head, length)) {
            Ok(frame) => self.frame = Some(frame),
            Err(cause) => self.end = Some(Err(cause)),
        }
        self.pending.clear();
        size.saturating_sub(before)
    }

    fn begin(&mut self, head: &FrameHeader, length: u64) -> Result<Frame, &'static str> {
        let mask = head.mask.ok_or("a client's frames must be masked")?;
        match (head.opcode, self.is_in_message) {
            _ if head.rsv1 || head.rsv2 || head.rsv3 => return Err("a frame has reserved bits set"),
            (OpCode::Data(Data::Binary), false) | (OpCode::Data(Data::Continue), true) => {
                self.is_in_message = !head.is_final
            }
            // [MQTT-6.0.0-1]
            (OpCode::Data(Data::Text), _) => return Err("MQTT needs binary frames, not text"),
            (OpCode::Control(_), _) if head.is_final && length <= MAX_CONTROL_BYTES => (),
            _ => return Err("a frame is out of its place, or too long for its kind"),
        }
        Ok(Frame { opcode: head.opcode, missing: length, mask })
    }

    fn handle_control(&mut self, kind: Control) {
        let payload = std::mem::take(&mut self.pending);
        match kind {
            Control::Ping if self.unsent.len() < MAX_UNSENT_BYTES => {
                _ = self.send(OpCode::Control(Control::Pong), &payload)
            }
            Control::Close => {
                self.close(payload.get(..2).unwrap_or_default());
                self.end = Some(Ok(()));
            }
            _ => (),
        }
    }

    pub fn send(&mut self, opcode: OpCode, payload: &[u8]) -> io::Result<()> {
        if self.has_sent_close {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.unsent.reserve(MAX_HEAD_BYTES + payload.len());
        let head = FrameHeader { opcode, ..FrameHeader::default() };
        head.format(payload.len() as u64, &mut self.unsent).map_err(io::Error::other)?;
        self.unsent.extend_from_slice(payload);
        Ok(())
    }

    pub fn close(&mut self, code: &[u8]) {
        let _ = self.send(OpCode::Control(Control::Close), code);
        self.has_sent_close = true;
    }
}

fn unmask(bytes: &mut [u8], mask: &mut [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(*mask)).to_ne_bytes());
    rest.iter_mut().zip(*mask).for_each(|(byte, key)| *byte ^= key);
    mask.rotate_left(rest.len());
}

/// The payloads, the answers and the end that come of this input, in reads of this size.
#[cfg(any(test, fuzzing))]
pub fn outcome(input: &[u8], read_size: usize) -> (Vec<u8>, Vec<u8>, Option<Result<(), &'static str>>) {
    let (mut framing, mut payloads) = (Framing::default(), Vec::new());
    for piece in input.to_vec().chunks_mut(read_size) {
        let size = framing.handle_input(piece);
        payloads.extend_from_slice(&piece[..size]);
    }
    (payloads, framing.unsent, framing.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The masked "Hello" of RFC 6455, 5.7.
    fn hello(first: u8) -> Vec<u8> {
        vec![first, 0x85, 0x37, 0xfa, 0x21, 0x3d, 0x7f, 0x9f, 0x4d, 0x51, 0x58]
    }

    #[test]
    fn fragments_with_a_ping_between_them_read_the_same_however_they_are_cut() {
        let close = vec![0x88, 0x82, 0, 0, 0, 0, 3, 232];
        let input = [hello(0x02), hello(0x89), vec![0, 0x80, 1, 2, 3, 4], hello(0x80), close, hello(0x82)].concat();
        for size in 1..=input.len() {
            let answers = b"\x8a\x05Hello\x88\x02\x03\xe8".to_vec();
            assert_eq!(outcome(&input, size), (b"HelloHello".to_vec(), answers, Some(Ok(()))));
        }
    }

    #[test]
    fn a_bad_frame_ends_the_input_and_what_came_before_counts() {
        let long_ping = vec![0x89, 0xfe, 0, 126, 0, 0, 0, 0];
        for bad in
            [hello(0x81), hello(0x80), hello(0xc2), hello(0x83), hello(0x8b), hello(0x09), vec![0x82, 0], long_ping]
        {
            let (payloads, _, end) = outcome(&[hello(0x82), bad.clone(), hello(0x82)].concat(), 64);
            assert!(payloads == b"Hello" && matches!(end, Some(Err(_))), "{bad:?}");
        }
    }
}
