//! Tokens and passwords.

use std::fmt;

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::reloadable::Reloadable;

/// The secrets that are accepted for one purpose. There are several while one replaces another.
pub type Secrets = Reloadable<Vec<Secret>>;

/// A secret text. It cannot be printed by accident, and comparing it takes constant time.
#[derive(Clone)]
pub struct Secret {
    text: String,
    hash: [u8; 32],
}

fn hash(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, bytes).as_ref());
    hash
}

impl Secret {
    /// Among cluster secrets, this word stands for having none, so that a running cluster can be given its first.
    pub const NONE: &str = "none";

    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { hash: hash(text.as_bytes()), text }
    }

    /// The text, to be sent to a server.
    pub fn expose(&self) -> &str {
        &self.text
    }

    /// Whether `offered` is this secret. Hashes are compared, so that not even the length shows.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.hash.ct_eq(&hash(offered)).into()
    }

    /// What a node shows another in place of the secret.
    pub(crate) fn peer_proof(&self) -> [u8; 32] {
        if self.text == Self::NONE { [0; 32] } else { hash(&[b"shardwright peer", &self.hash[..]].concat()) }
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.hash.ct_eq(&other.hash).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
