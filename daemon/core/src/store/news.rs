//! What a commit tells the other nodes of a cluster: keepers' notes and stored messages, packed into one row.

use crate::StoreError;
use crate::bus::Envelope;
use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// The message that the records after it are about.
const MESSAGE: u8 = 1;
/// The keeper that the notes after it are for.
const KEEPER: u8 = 2;
const NOTE: u8 = 3;
const DELIVER: u8 = 4;

/// What a keeper on another node has told with [`super::Unit::tell`].
pub struct Note<'a> {
    bytes: &'a [u8],
    message: Option<&'a Arc<Envelope>>,
}

impl<'a> Note<'a> {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, StoreError> {
        Ok(postcard::from_bytes(self.bytes)?)
    }

    /// For a note from [`super::Unit::tell_about`].
    pub fn message(&self) -> Result<&'a Arc<Envelope>, StoreError> {
        self.message.ok_or_else(damaged)
    }
}

fn damaged() -> StoreError {
    StoreError::new("another node's news is not understood; do all nodes run the same version?")
}

#[derive(Default)]
pub(super) struct News {
    pub bytes: Vec<u8>,
    last_message: i64,
    last_keeper: &'static str,
}

impl News {
    pub fn turn_to(&mut self, message: &Envelope) {
        if std::mem::replace(&mut self.last_message, message.id()) != message.id() {
            self.bytes.put_u8(MESSAGE);
            self.bytes.put_i64(message.id());
            message.view().encode(&mut self.bytes);
        }
    }

    pub fn add_note(&mut self, keeper: &'static str, note: &impl Serialize) {
        if std::mem::replace(&mut self.last_keeper, keeper) != keeper {
            self.add(KEEPER, keeper.as_bytes());
        }
        self.add(NOTE, &postcard::to_stdvec(note).expect("a note has a fixed shape"));
    }

    fn add(&mut self, kind: u8, body: &[u8]) {
        self.bytes.put_u8(kind);
        self.bytes.put_u32(body.len() as u32);
        self.bytes.put_slice(body);
    }

    pub fn add_delivery(&mut self, message: &Envelope) {
        self.turn_to(message);
        self.bytes.put_u8(DELIVER);
        // An owner may emit several messages under one id.
        self.last_message = 0;
    }
}

pub(super) enum Item<'a> {
    Note(&'a [u8], Note<'a>),
    Deliver(&'a Envelope),
}

pub(super) struct Reader<'a> {
    input: &'a [u8],
    keeper: &'a [u8],
    message: Option<Arc<Envelope>>,
}

impl<'a> Reader<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Reader { input, keeper: &[], message: None }
    }

    pub fn next(&mut self) -> Result<Option<Item<'_>>, StoreError> {
        while let Ok(kind) = self.input.try_get_u8() {
            match kind {
                MESSAGE => {
                    let id = self.input.try_get_i64()?;
                    self.message = Some(Arc::new(Envelope::decode(&mut self.input)?.with_id(id)));
                }
                KEEPER => self.keeper = self.body()?,
                NOTE => {
                    let bytes = self.body()?;
                    return Ok(Some(Item::Note(self.keeper, Note { bytes, message: self.message.as_ref() })));
                }
                DELIVER => return Ok(Some(Item::Deliver(self.message.as_ref().ok_or_else(damaged)?))),
                _ => return Err(damaged()),
            }
        }
        Ok(None)
    }

    fn body(&mut self) -> Result<&'a [u8], StoreError> {
        let length = self.input.try_get_u32()?;
        self.input.split_off(..length as usize).ok_or_else(damaged)
    }
}
