//! Links between nodes. Each end proves that it knows the launch's secret, and encrypts every message after that.

use crate::Link;
use crate::link::Seal;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

/// How long the other end may take over its proof.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub type Secret = [u8; 32];

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Caller,
    Listener,
}

/// Each direction of each connection has a key of its own, so counting its messages gives unique nonces.
struct Cipher {
    key: LessSafeKey,
    count: u128,
}

impl Cipher {
    fn new(key: blake3::Hash) -> Box<Self> {
        let key = UnboundKey::new(&AES_256_GCM, key.as_bytes()).expect("a hash has the length of a key");
        Box::new(Self { key: LessSafeKey::new(key), count: 0 })
    }

    fn nonce(&mut self) -> Nonce {
        self.count += 1;
        Nonce::assume_unique_for_key(self.count.to_le_bytes().as_chunks().0[0])
    }
}

impl Seal for Cipher {
    fn close(&mut self, body: &mut Vec<u8>) -> Option<()> {
        let nonce = self.nonce();
        self.key.seal_in_place_append_tag(nonce, Aad::empty(), body).ok()
    }

    fn open<'a>(&mut self, body: &'a mut [u8]) -> Option<&'a [u8]> {
        let nonce = self.nonce();
        Some(self.key.open_in_place(nonce, Aad::empty(), body).ok()?)
    }
}

/// A stranger is sent nothing but random bytes and a hash, and nothing that it sends is parsed.
pub fn authenticate(mut stream: TcpStream, secret: &Secret, side: Side) -> io::Result<Link> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut exchange = |ours: [u8; 32]| {
        let mut theirs = [0; 32];
        stream.write_all(&ours).and_then(|()| stream.read_exact(&mut theirs)).map(|()| theirs)
    };
    let ours: [u8; 32] = rand::random();
    let theirs = exchange(ours)?;
    let nonces = if side == Side::Caller { [ours, theirs] } else { [theirs, ours] };
    let derive = |purpose: &[u8]| {
        [side == Side::Caller, side != Side::Caller].map(|from_caller| {
            let mut hasher = blake3::Hasher::new_keyed(secret);
            hasher.update(nonces.as_flattened()).update(&[from_caller.into()]).update(purpose).finalize()
        })
    };
    let ([proof, expected], [sending, receiving]) = (derive(b"proof"), derive(b"cipher"));
    if blake3::Hash::from(exchange(proof.into())?) != expected {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the other end is not part of this job"));
    }
    stream.set_read_timeout(None)?;
    let mut link = Link::new(stream.into());
    link.outbox.seal = Some(Cipher::new(sending));
    link.inbox.seal = Some(Cipher::new(receiving));
    Ok(link)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpListener;

    fn meet(secrets: [Secret; 2]) -> [io::Result<Link>; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let caller = std::thread::spawn(move || authenticate(stream, &secrets[0], Side::Caller));
        let answered = authenticate(listener.accept().unwrap().0, &secrets[1], Side::Listener);
        [caller.join().unwrap(), answered]
    }

    #[test]
    fn messages_pass_between_those_who_share_a_secret() {
        let [mut one, mut other] = meet([[7; 32]; 2]).map(Result::unwrap);
        let long = "x".repeat(50_000);
        one.outbox.send(&long).unwrap();
        other.outbox.send(&5u32).unwrap();
        assert_eq!((other.inbox.receive::<String>().unwrap(), one.inbox.receive::<u32>().unwrap()), (long, 5));
    }

    #[test]
    fn a_message_cannot_be_read_on_its_way() {
        let [mut one, other] = meet([[7; 32]; 2]).map(Result::unwrap);
        one.outbox.send(&"swordfish").unwrap();
        drop(one);
        let (wire, mut seen) = (std::os::fd::AsFd::as_fd(&other.inbox).try_clone_to_owned().unwrap(), Vec::new());
        TcpStream::from(wire).read_to_end(&mut seen).unwrap();
        assert!(seen.len() > 9 && !seen.windows(9).any(|window| window == b"swordfish"));
    }

    #[test]
    fn both_ends_refuse_a_wrong_secret() {
        assert!(meet([[7; 32], [8; 32]]).iter().all(Result::is_err));
    }

    #[test]
    fn a_message_out_of_turn_is_refused() {
        let [mut one, mut other] = meet([[7; 32]; 2]).map(Result::unwrap);
        one.outbox.seal.as_mut().unwrap().close(&mut b"a message that is dropped on the way".to_vec()).unwrap();
        one.outbox.send(&1u32).unwrap();
        assert!(other.inbox.receive::<u32>().is_err());
    }
}
