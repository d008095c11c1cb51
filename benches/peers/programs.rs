//! Real programs, each as one process, since the peers save no MPI job.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::support::{run, source};

/// Open MPI then starts no daemon for a lone process.
const SETTINGS: &str =
    "env OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_btl=self OMPI_MCA_pml=ob1 LD_PRELOAD=./answer.so";

fn shell(line: &str) -> Result<()> {
    run(Command::new("sh").args(["-c", line])).map(drop)
}

/// Gives each one's name and command, ready to run in the current directory.
pub fn prepare() -> Result<Vec<(&'static str, String)>> {
    for entry in fs::read_dir(source("peers/programs"))? {
        let entry = entry?;
        fs::copy(entry.path(), entry.file_name())?;
    }
    let melt = fs::read_to_string(source("melt.lmp"))?.replace("0 10", "0 60").replace("run 3000", "run 1000000");
    fs::write("melt.lmp", melt)?;
    fs::write("grompp.mdp", "nsteps=-1\ncoulombtype=PME\nnstlog=0\nnstenergy=0\n")?;
    shell("gcc -O2 -shared -fPIC -pthread answer.c -o answer.so && javac Accounts.java")?;
    shell("gmx genconf -f /usr/share/gromacs/top/spc216.gro -nbox 8 8 8 -o conf.gro && gmx grompp -p water.top")?;
    let mut programs = vec![
        ("LAMMPS", "lmp -log none -screen none -in melt.lmp"),
        ("GROMACS", "gmx -nobackup mdrun -nt 1"),
        ("NumPy", "/usr/bin/python3 diffuse.py"),
        ("JVM", "java -XX:-UsePerfData Accounts"),
    ];
    if let Some(top) = env::var_os("NPB") {
        fs::copy(Path::new(&top).join("openmpi/cg.B.x"), "cg")?;
        programs.push(("NPB CG", "./cg"));
    }
    Ok(programs.into_iter().map(|(name, command)| (name, format!("{SETTINGS} {command}"))).collect())
}
