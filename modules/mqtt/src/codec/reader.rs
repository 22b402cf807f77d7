//! The data types of MQTT 5, section 1.5.

use super::Fault;

pub struct Reader<'a>(pub &'a [u8]);

#[cold]
fn cut_short(what: &str) -> Fault {
    Fault::malformed(format!("the packet ends inside its {what}"))
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, length: usize, what: &str) -> Result<&'a [u8], Fault> {
        self.0.split_off(..length).ok_or_else(|| cut_short(what))
    }

    #[inline]
    fn array<const N: usize>(&mut self, what: &str) -> Result<[u8; N], Fault> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(|| cut_short(what))?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub fn byte(&mut self, what: &str) -> Result<u8, Fault> {
        self.array(what).map(u8::from_be_bytes)
    }

    #[inline]
    pub fn two_bytes(&mut self, what: &str) -> Result<u16, Fault> {
        self.array(what).map(u16::from_be_bytes)
    }

    pub fn four_bytes(&mut self, what: &str) -> Result<u32, Fault> {
        self.array(what).map(u32::from_be_bytes)
    }

    #[inline]
    pub fn variable(&mut self, what: &str) -> Result<u32, Fault> {
        let (value, length) = variable(self.0)?.ok_or_else(|| cut_short(what))?;
        self.0 = &self.0[length..];
        Ok(value)
    }

    #[inline]
    pub fn binary(&mut self, what: &str) -> Result<&'a [u8], Fault> {
        let length = self.two_bytes(what)?;
        self.take(length.into(), what)
    }

    /// A string that its user checks for NUL.
    #[inline]
    pub fn utf8(&mut self, what: &str) -> Result<&'a str, Fault> {
        // [MQTT-1.5.4-1]
        str::from_utf8(self.binary(what)?).map_err(|_| Fault::malformed(format!("the {what} is not UTF-8")))
    }

    pub fn string(&mut self, what: &str) -> Result<&'a str, Fault> {
        match self.utf8(what)? {
            // [MQTT-1.5.4-2]
            text if text.contains('\0') => Err(Fault::malformed(format!("the {what} contains NUL"))),
            text => Ok(text),
        }
    }

    #[inline]
    pub fn packet_id(&mut self) -> Result<u16, Fault> {
        match self.two_bytes("packet identifier")? {
            // [MQTT-2.2.1-3]
            0 => Err(Fault::protocol("the packet identifier is zero")),
            packet_id => Ok(packet_id),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn finish(self) -> Result<(), Fault> {
        if self.is_empty() { Ok(()) } else { Err(Fault::malformed("the packet has bytes after its last field")) }
    }
}

/// A variable byte integer and its length, or `None` if it has not all arrived.
#[inline]
pub fn variable(input: &[u8]) -> Result<Option<(u32, usize)>, Fault> {
    let mut value = 0;
    for (index, &byte) in input.iter().enumerate() {
        value |= u32::from(byte & 0x7f) << (7 * index);
        match byte {
            // [MQTT-1.5.5-1]
            0 if index > 0 => return Err(Fault::malformed("a length is not in its shortest form")),
            ..0x80 => return Ok(Some((value, index + 1))),
            _ if index == 3 => return Err(Fault::malformed("a length has more than four bytes")),
            _ => (),
        }
    }
    Ok(None)
}
