! The calls that a program may make to ckpt, for Fortran 2003 and later. Without ckpt-run they do nothing.
!
! There is nothing to link, except -ldl before glibc 2.34. Statically linked programs cannot use the calls.
! The procedures are recursive and keep no state, so that any thread may call them.
!
! SPDX-License-Identifier: Apache-2.0
module ckpt
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: ckpt_checkpoint, ckpt_hold, ckpt_release, ckpt_exclude, ckpt_on, ckpt_hook

  ! What ckpt_checkpoint gives.
  integer, parameter, public :: ckpt_failed = -1, ckpt_continuing = 0, ckpt_restarted = 1
  ! The events of ckpt_on.
  integer, parameter, public :: ckpt_on_checkpoint = 0, ckpt_on_continue = 1, ckpt_on_restart = 2

  abstract interface
    subroutine ckpt_hook(arg) bind(c)
      import :: c_ptr
      type(c_ptr), value :: arg
    end subroutine

    integer(c_int) function checkpoint_call() bind(c)
      import :: c_int
    end function

    subroutine plain_call() bind(c)
    end subroutine

    integer(c_int) function exclude_call(start, length) bind(c)
      import :: c_int, c_ptr, c_size_t
      type(c_ptr), value :: start
      integer(c_size_t), value :: length
    end function

    integer(c_int) function on_call(event, hook, arg) bind(c)
      import :: c_funptr, c_int, c_ptr
      integer(c_int), value :: event
      type(c_funptr), value :: hook
      type(c_ptr), value :: arg
    end function
  end interface

  interface
    type(c_funptr) function dlsym(handle, name) bind(c, name='dlsym')
      import :: c_char, c_funptr, c_ptr
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: name(*)
    end function
  end interface

contains

  ! Checkpoints here; under MPI every rank calls it. Not for use inside a hold, a hook or an I/O statement.
  ! Gives ckpt_continuing, ckpt_restarted, or ckpt_failed, which it also does without ckpt-run.
  recursive integer function ckpt_checkpoint() result(outcome)
    procedure(checkpoint_call), pointer :: agent
    type(c_funptr) :: address
    outcome = ckpt_failed
    address = find('ckpt_checkpoint' // c_null_char)
    if (.not. c_associated(address)) return
    call c_f_procpointer(address, agent)
    outcome = agent()
  end function

  ! No checkpoint is taken until the matching ckpt_release. Holds nest. After two minutes a waiting checkpoint fails.
  recursive subroutine ckpt_hold()
    call run(find('ckpt_hold' // c_null_char))
  end subroutine

  recursive subroutine ckpt_release()
    call run(find('ckpt_release' // c_null_char))
  end subroutine

  ! The whole pages of so many bytes are not saved, and read as zeros after a restart. Gives 0, or -1 beyond 256 ranges.
  ! A length of 0 takes back the range with that start: do so before it is deallocated or goes out of scope.
  recursive integer function ckpt_exclude(start, length) result(status)
    type(c_ptr), intent(in) :: start
    integer(c_size_t), intent(in) :: length
    procedure(exclude_call), pointer :: agent
    type(c_funptr) :: address
    status = 0
    address = find('ckpt_exclude' // c_null_char)
    if (.not. c_associated(address)) return
    call c_f_procpointer(address, agent)
    status = agent(start, length)
  end function

  ! Runs hook(arg) at each such event, on a thread of ckpt's. Gives 0, or -1 for an unknown event or beyond 64 hooks.
  recursive integer function ckpt_on(event, hook, arg) result(status)
    integer, intent(in) :: event
    procedure(ckpt_hook) :: hook
    type(c_ptr), intent(in), optional :: arg
    procedure(on_call), pointer :: agent
    type(c_funptr) :: address
    type(c_ptr) :: given
    status = 0
    address = find('ckpt_on' // c_null_char)
    if (.not. c_associated(address)) return
    given = c_null_ptr
    if (present(arg)) given = arg
    call c_f_procpointer(address, agent)
    status = agent(int(event, c_int), c_funloc(hook), given)
  end function

  recursive subroutine run(address)
    type(c_funptr), intent(in) :: address
    procedure(plain_call), pointer :: agent
    if (.not. c_associated(address)) return
    call c_f_procpointer(address, agent)
    call agent()
  end subroutine

  recursive type(c_funptr) function find(name) result(address)
    character(kind=c_char, len=*), intent(in) :: name
    ! Null is RTLD_DEFAULT.
    address = dlsym(c_null_ptr, name)
  end function

end module
