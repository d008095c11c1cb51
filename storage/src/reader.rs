//! Reading one part of a checkpoint.

use std::path::PathBuf;

use crate::chain::{Chain, find_manifest};
use crate::codec::Decoder;
use crate::manifest::MAX_BODY_BYTES;
use crate::{Access, ChunkId, Entry, Error, Inflow, Label, Result, Sources, Supply, Tap};

/// An open part. It owns no thread and no lock, and keeps working in a child after `fork`.
pub struct Reader {
    access: Access,
    path: PathBuf,
    chain: Chain,
    body: Vec<u8>,
}

impl Reader {
    /// Reads the part's body, and checks that some source has each of its chunks. With a key, this vouches for the label.
    pub fn open(sources: &Sources, label: &Label, part: u32, access: &Access) -> Result<Self> {
        let manifest = find_manifest(sources, label, |manifest| manifest.authenticate(access))?;
        let contents = manifest.parts().iter().find(|contents| contents.number == part);
        let contents = contents.ok_or_else(|| Error::damaged(&manifest.path, format!("it has no part {part}")))?;
        let chain = Chain::new(sources, label.id, &contents.chunks);
        contents.chunks.iter().try_for_each(|id| chain.find(*id).map(drop))?;
        let lengths = contents.body.iter().map(|id| chain.find(*id).map(|entry| u64::from(entry.plain_len)));
        if lengths.sum::<Result<u64>>()? > MAX_BODY_BYTES {
            return Err(Error::damaged(&manifest.path, format!("the body of its part {part} is longer than 2 GiB")));
        }
        let reader = Self { access: access.clone(), path: manifest.path.clone(), chain, body: Vec::new() };
        let (mut body, mut lane) = (Vec::new(), reader.lane());
        for &chunk in &contents.body {
            let start = body.len();
            body.resize(start + reader.chain.find(chunk)?.plain_len as usize, 0);
            lane.get(chunk, &mut body[start..])?;
        }
        drop(lane);
        Ok(Self { body, ..reader })
    }

    /// The body given to [`Writer::finish`](crate::Writer::finish), verified.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The id that these bytes would have in this checkpoint.
    pub fn id_of(&self, plain: &[u8]) -> ChunkId {
        self.access.id_of(plain)
    }

    /// The bytes that a chunk takes on disk; `None` if it is not one of this part's.
    pub fn stored_len(&self, id: ChunkId) -> Option<u32> {
        self.chain.entry(id).map(|entry| entry.stored_len)
    }

    /// Has the kernel read further ahead of the lanes. Does not block.
    pub fn prefetch(&self) {
        self.chain.prefetch();
    }

    /// The means for one thread to read chunks.
    pub fn lane(&self) -> ReadLane<'_> {
        ReadLane {
            reader: self,
            tap: self.chain.tap(),
            opener: Opener::new(&self.access),
            inflow: None,
            sealed: Vec::new(),
        }
    }

    /// For so many `lanes`, which will ask for all these chunks in about this order.
    pub fn inflow(&self, mut ids: impl Iterator<Item = ChunkId>, lanes: usize) -> Inflow {
        Inflow::plan(&self.chain, &mut ids, lanes)
    }
}

/// Turns stored bytes into plain ones.
pub(crate) struct Opener<'a> {
    access: &'a Access,
    decoder: Option<Decoder>,
}

impl<'a> Opener<'a> {
    pub fn new(access: &'a Access) -> Self {
        Self { access, decoder: None }
    }

    /// `out` has the chunk's length.
    pub fn open(&mut self, entry: &Entry, stored: &mut [u8], out: &mut [u8]) -> std::result::Result<(), &'static str> {
        let encoded = match &self.access.key {
            Some(key) => key.open(&entry.context(), stored).ok_or("has been changed by someone who lacks the key")?,
            None => stored,
        };
        self.decode(entry, encoded, out)
    }

    fn decode(&mut self, entry: &Entry, encoded: &[u8], out: &mut [u8]) -> std::result::Result<(), &'static str> {
        let decoded = (entry.plain_len as usize == out.len())
            .then(|| self.decoder.get_or_insert_with(Decoder::new).decode(encoded, out));
        decoded.flatten().ok_or("cannot be decoded")
    }
}

/// One thread's access to a [`Reader`].
pub struct ReadLane<'a> {
    reader: &'a Reader,
    tap: Box<dyn Tap + 'a>,
    opener: Opener<'a>,
    inflow: Option<&'a Inflow>,
    /// Decrypting needs a copy of its own.
    sealed: Vec<u8>,
}

impl<'a> ReadLane<'a> {
    #[allow(missing_docs)]
    pub fn fed_by(self, inflow: &'a Inflow) -> Self {
        Self { inflow: Some(inflow), ..self }
    }

    /// Verifies a chunk and decodes it into `out`, which has its exact length. After an error, `out` holds anything.
    pub fn get(&mut self, id: ChunkId, out: &mut [u8]) -> Result<()> {
        if self.reader.chain.entry(id).is_none_or(|entry| entry.plain_len as usize != out.len()) {
            return Err(Error::NoChunk { path: self.reader.path.clone(), id, len: out.len() });
        }
        let Self { opener, sealed, .. } = self;
        let open = |entry: &Entry, stored: &[u8]| match opener.access.key {
            None => opener.decode(entry, stored, out).ok(),
            Some(_) => (stored.clone_into(sealed), opener.open(entry, sealed, out).ok()).1,
        };
        if self.inflow.and_then(|inflow| inflow.with_chunk(id, open)).is_some() {
            return Ok(());
        }
        self.tap.read(id, None, &mut |entry, stored| self.opener.open(entry, stored, out))
    }
}
