//! Changes to bytes, and changes to CBOR that leave it well formed, so that what uses the values is reached too.

use minicbor::data::Type;
use minicbor::{Decoder, Encoder};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use std::ops::Range;

/// Repeating an item adds no more than this.
const GROWTH: usize = 64 << 10;
const DEEPEST: usize = 32;
const NULL: u8 = 0xf6;
const ARRAY_OF_ONE: u8 = 0x81;

struct Item {
    bytes: Range<usize>,
    /// If it is in an array: where that begins, where its first item does, and how many it has.
    array: Option<(Range<usize>, u64)>,
}

/// Lists the next item and all within it.
fn walk(cbor: &mut Decoder, array: Option<(Range<usize>, u64)>, depth: usize, items: &mut Vec<Item>) -> Option<()> {
    let start = cbor.position();
    match cbor.datatype().ok().filter(|_| depth < DEEPEST)? {
        Type::Array => {
            let count = cbor.array().ok()??;
            let head = start..cbor.position();
            (0..count).try_for_each(|_| walk(cbor, Some((head.clone(), count)), depth + 1, items))?;
        }
        Type::Map => (0..cbor.map().ok()??.saturating_mul(2)).try_for_each(|_| walk(cbor, None, depth + 1, items))?,
        _ => cbor.skip().ok()?,
    }
    items.push(Item { bytes: start..cbor.position(), array });
    Some(())
}

/// Small, or at the edge of some number of bits.
fn number(random: &mut SmallRng) -> u64 {
    let bits = match random.random_range(0..3) {
        0 => return random.random_range(0..20),
        1 => *[7, 8, 16, 31, 32, 63, 64].choose(random).unwrap(),
        _ => random.random_range(0..64),
    };
    1u64.unbounded_shl(bits).wrapping_sub(random.random_range(0..2))
}

fn change_item(bytes: &mut Vec<u8>, random: &mut SmallRng) -> Option<()> {
    let (mut cbor, mut items) = (Decoder::new(bytes), Vec::new());
    while walk(&mut cbor, None, 0, &mut items).is_some() {}
    let (item, other) = (items.choose(random)?, items.choose(random)?);
    let own = &bytes[item.bytes.clone()];
    let new = match random.random_range(0..10) {
        0..3 => minicbor::to_vec(number(random)).ok()?,
        3 => minicbor::to_vec(minicbor::decode::<i64>(own).ok()?.wrapping_add(random.random_range(-2..=2))).ok()?,
        4 => bytes[other.bytes.clone()].to_vec(),
        // Its own kind, with a length that is a lie.
        5 => [&[own[0] & 0xe0 | 27][..], &number(random).to_be_bytes()].concat(),
        6 => [vec![ARRAY_OF_ONE; number(random) as usize % GROWTH], vec![NULL]].concat(),
        _ => {
            let (head, count) = item.array.clone()?;
            let times = *[0, 0, 2, GROWTH / own.len() + 1].choose(random)?;
            let mut new_head = Encoder::new(Vec::new());
            new_head.array((count - 1).saturating_add(times as u64)).ok()?;
            bytes.splice(item.bytes.clone(), own.repeat(times));
            bytes.splice(head, new_head.into_writer());
            return Some(());
        }
    };
    bytes.splice(item.bytes.clone(), new);
    Some(())
}

fn change_bytes(bytes: &mut Vec<u8>, random: &mut SmallRng) {
    // Headers and trailers get more than their share.
    let (len, near) = (bytes.len(), random.random_range(0..=bytes.len().min(24)));
    let at = *[near, len - near, random.random_range(0..=len), random.random_range(0..=len)].choose(random).unwrap();
    let span = at..len.min(at + (1 << random.random_range(0..4)));
    match random.random_range(0..8) {
        0..2 => bytes[span].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.random_range(0..8)),
        2..4 => bytes[span].iter_mut().zip(number(random).to_le_bytes()).for_each(|(byte, new)| *byte = new),
        4 => random.fill(&mut bytes[span]),
        5 => bytes.truncate(at),
        6 => drop(bytes.drain(span)),
        _ => drop(bytes.splice(at..at, number(random).to_string().into_bytes())),
    }
}

pub fn mutant(sample: &[u8], random: &mut SmallRng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    while bytes == sample || random.random_ratio(1, 3) {
        if random.random_ratio(1, 4) || change_item(&mut bytes, random).is_none() {
            change_bytes(&mut bytes, random);
        }
    }
    bytes
}
