! Adds up 1 to 1000, with a checkpoint half way.
!
!     gfortran api/fortran/ckpt.f90 examples/calls.f90 -o calls
module messages
  use, intrinsic :: iso_c_binding, only: c_ptr
  use, intrinsic :: iso_fortran_env, only: output_unit
  implicit none
contains
  subroutine say(line)
    character(*), intent(in) :: line
    print '(a)', line
    flush (output_unit)
  end subroutine

  subroutine on_restart(unused) bind(c)
    type(c_ptr), value :: unused
    call say('hook')
  end subroutine
end module

program calls
  use, intrinsic :: iso_c_binding, only: c_loc, c_size_t, c_sizeof
  use ckpt
  use messages
  implicit none
  integer, allocatable, target :: scratch(:, :)
  integer :: step, total

  allocate (scratch(256, 1024))
  if (ckpt_on(ckpt_on_restart, on_restart) /= 0) error stop
  if (ckpt_exclude(c_loc(scratch), size(scratch, kind=c_size_t) * c_sizeof(scratch(1, 1))) /= 0) error stop

  total = 0
  do step = 1, 1000
    ! A restart between filling the scratch memory and reading it would find zeros.
    call ckpt_hold()
    scratch(:, :step) = 1
    total = total + sum(scratch(1, :step))
    call ckpt_release()

    if (step == 500) then
      if (ckpt_checkpoint() == ckpt_restarted) call say('restarted')
    end if
  end do

  ! The memory may be allocated again, for data that matters.
  if (ckpt_exclude(c_loc(scratch), 0_c_size_t) /= 0) error stop
  deallocate (scratch)
  print '(a, i0)', 'sum ', total
  flush (output_unit)
end program
