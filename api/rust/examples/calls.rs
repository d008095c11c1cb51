//! Adds up 1 to 1000, with a checkpoint half way.

use ckpt_api::{Event, Outcome, TooManyHooks};

fn main() -> Result<(), TooManyHooks> {
    ckpt_api::on(Event::Restart, || println!("hook"))?;
    let mut scratch = ckpt_api::exclude(vec![0u8; 1 << 20]);

    let mut sum = 0;
    for step in 1..=1000 {
        // A restart between filling the scratch memory and reading it would find zeros.
        let hold = ckpt_api::hold();
        let ones = &mut scratch.during(&hold)[..step * 1024];
        ones.fill(1);
        sum += ones.iter().step_by(1024).map(|&one| u32::from(one)).sum::<u32>();
        drop(hold);

        if step == 500 && ckpt_api::checkpoint() == Outcome::Restarted {
            println!("restarted");
        }
    }
    println!("sum {sum}");
    Ok(())
}
