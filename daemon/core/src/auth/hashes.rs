//! Password hashes: our own Argon2, and those of the servers that users move from.

use argon2::Argon2;
use argon2::password_hash::{PasswordVerifier, phc::PasswordHash};
use aws_lc_rs::{constant_time, pbkdf2};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha512};
use std::num::NonZeroU32;

pub enum Hash<'a> {
    Argon2(Box<PasswordHash>),
    /// ntfy's.
    Bcrypt(&'a str),
    /// Mosquitto's `$6$`: one SHA-512 over the password and then the salt.
    Sha512 {
        salt: Vec<u8>,
        digest: Vec<u8>,
    },
    /// Mosquitto's `$7$`.
    Pbkdf2 {
        rounds: NonZeroU32,
        salt: Vec<u8>,
        digest: Vec<u8>,
    },
}

impl<'a> Hash<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let bytes = |field: &str| STANDARD.decode(field).ok();
        let digest = |field| bytes(field).filter(|digest| digest.len() == Sha512::output_size());
        match Vec::from_iter(text.split('$'))[..] {
            ["", "6", salt, hash] => Some(Hash::Sha512 { salt: bytes(salt)?, digest: digest(hash)? }),
            ["", "7", rounds, salt, hash] => {
                Some(Hash::Pbkdf2 { rounds: rounds.parse().ok()?, salt: bytes(salt)?, digest: digest(hash)? })
            }
            ["", "2a" | "2b" | "2y", ..] => text.parse::<bcrypt::HashParts>().ok().map(|_| Hash::Bcrypt(text)),
            ["", "argon2id", ..] => {
                PasswordHash::new(text).ok().filter(|hash| hash.hash.is_some()).map(|hash| Hash::Argon2(hash.into()))
            }
            _ => None,
        }
    }

    pub fn verify(&self, password: &[u8]) -> bool {
        match self {
            Hash::Argon2(hash) => Argon2::default().verify_password(password, &**hash).is_ok(),
            Hash::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
            Hash::Sha512 { salt, digest } => constant_time::verify_slices_are_equal(
                &Sha512::new().chain_update(password).chain_update(salt).finalize(),
                digest,
            )
            .is_ok(),
            Hash::Pbkdf2 { rounds, salt, digest } => {
                pbkdf2::verify(pbkdf2::PBKDF2_HMAC_SHA512, *rounds, salt, password, digest).is_ok()
            }
        }
    }
}
