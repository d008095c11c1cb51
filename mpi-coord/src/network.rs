//! Links between nodes. Each end proves that it knows the launch's secret, and signs every message after that.

use crate::Link;
use crate::link::Seal;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

/// How long the other end may take over its proof.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Secret = [u8; 32];

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Caller,
    Listener,
}

struct Signer {
    key: [u8; 32],
    count: u64,
}

impl Seal for Signer {
    fn tag(&mut self, body: &[u8]) -> [u8; 32] {
        self.count += 1;
        blake3::Hasher::new_keyed(&self.key).update(&self.count.to_le_bytes()).update(body).finalize().into()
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
    let [mut sending, mut receiving] = [side == Side::Caller, side != Side::Caller].map(|from_caller| {
        let mut hasher = blake3::Hasher::new_keyed(secret);
        Signer { key: hasher.update(nonces.as_flattened()).update(&[from_caller.into()]).finalize().into(), count: 0 }
    });
    if blake3::Hash::from(exchange(sending.tag(&[]))?) != receiving.tag(&[]) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the other end is not part of this job"));
    }
    stream.set_read_timeout(None)?;
    let mut link = Link::new(stream.into());
    link.outbox.seal = Some(Box::new(sending));
    link.inbox.seal = Some(Box::new(receiving));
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
    fn both_ends_refuse_a_wrong_secret() {
        assert!(meet([[7; 32], [8; 32]]).iter().all(Result::is_err));
    }

    #[test]
    fn a_message_out_of_turn_is_refused() {
        let [mut one, mut other] = meet([[7; 32]; 2]).map(Result::unwrap);
        one.outbox.seal.as_mut().unwrap().tag(b"a message that is dropped on the way");
        one.outbox.send(&1u32).unwrap();
        assert!(other.inbox.receive::<u32>().is_err());
    }
}
