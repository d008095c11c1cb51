//! Authenticated encryption, with AES-256-GCM.
//!
//! Thousands of nodes seal more chunks than random nonces allow under one key. So each message has a key of its own,
//! derived from a random salt and from what the message is.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use minicbor::{Decode, Encode};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::error::Context;
use crate::{Error, Result};

const SALT_BYTES: usize = 16;
const TAG_BYTES: usize = 16;
const FILE_BYTES: std::ops::RangeInclusive<u64> = 32..=64 << 20;

/// Tells keys apart, and reveals nothing of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Fingerprint(#[cbor(n(0), with = "minicbor::bytes")] [u8; 16]);

/// The secrets that come of a key file.
#[derive(Clone)]
pub struct Key(Arc<Secrets>);

struct Secrets {
    ids: [u8; 32],
    cipher: [u8; 32],
    signatures: [u8; 32],
    fingerprint: Fingerprint,
}

impl Key {
    /// How much longer a sealed message is than a plain one.
    pub const OVERHEAD: usize = SALT_BYTES + TAG_BYTES;

    /// If the file is text, a byte order mark, carriage returns and white space at its ends make no difference.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(FILE_BYTES.end() + 1).read_to_end(&mut bytes));
        if !FILE_BYTES.contains(&(read.cannot("read the key file", path)? as u64)) {
            let cause = "is no key, which has 32 bytes to 64 MiB; make one with `head -c 32 /dev/urandom > FILE`";
            return Err(Error::WrongKey { path: path.into(), cause });
        }
        let text = str::from_utf8(&bytes).map(|text| text.trim_start_matches('\u{feff}').trim().replace('\r', ""));
        Ok(Self::new(text.as_ref().map_or(&bytes, |text| text.as_bytes())))
    }

    /// The key that comes of these bytes.
    pub fn new(material: &[u8]) -> Self {
        let root = blake3::derive_key("ckpt 1 key file", material);
        let [ids, cipher, signatures, print] = ["ids", "cipher", "signatures", "fingerprint"]
            .map(|purpose| *blake3::keyed_hash(&root, purpose.as_bytes()).as_bytes());
        Self(Arc::new(Secrets { ids, cipher, signatures, fingerprint: Fingerprint(print.as_chunks().0[0]) }))
    }

    #[allow(missing_docs)]
    pub fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint
    }

    pub(crate) fn hash(&self, plain: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0.ids, plain)
    }

    pub(crate) fn signer(&self) -> blake3::Hasher {
        blake3::Hasher::new_keyed(&self.0.signatures)
    }

    fn cipher(&self, salt: &[u8], context: &[u8]) -> (LessSafeKey, Nonce) {
        let key = blake3::Hasher::new_keyed(&self.0.cipher).update(salt).update(context).finalize();
        let key = UnboundKey::new(&AES_256_GCM, key.as_bytes()).expect("a hash has the length of a key");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN]))
    }

    /// Fills `buffer` with the sealed message, which opens only with the same `context`.
    pub fn seal_into<'a>(&self, context: &[u8], plain: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        let salt: [u8; SALT_BYTES] = crate::id::random();
        let (cipher, nonce) = self.cipher(&salt, context);
        buffer.clear();
        [&salt, plain].into_iter().for_each(|bytes| buffer.extend_from_slice(bytes));
        let tag = cipher.seal_in_place_separate_tag(nonce, Aad::empty(), &mut buffer[SALT_BYTES..]);
        buffer.extend_from_slice(tag.expect("no message has 64 GiB").as_ref());
        buffer
    }

    /// The same, in a new buffer.
    pub fn seal(&self, context: &[u8], plain: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        self.seal_into(context, plain, &mut sealed);
        sealed
    }

    /// Decrypts in place; `None` if the message is not authentic.
    pub fn open<'a>(&self, context: &[u8], sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (salt, rest) = sealed.split_at_mut_checked(SALT_BYTES)?;
        let (cipher, nonce) = self.cipher(salt, context);
        Some(cipher.open_in_place(nonce, Aad::empty(), rest).ok()?)
    }
}
