! One program for Fortran's three bindings: -DHEADER for mpif.h, -DF08 for mpi_f08, neither for the module mpi.
! Its stages are those of test-programs/mpi/ranks.h.
#ifdef F08
#define HANDLE(kind) type(kind)
#define STATUS type(MPI_Status)
#define SOURCE_OF(status) status%MPI_SOURCE
#else
#define HANDLE(kind) integer
#define STATUS integer, dimension(MPI_STATUS_SIZE)
#define SOURCE_OF(status) status(MPI_SOURCE)
#endif

module binding
#if defined(F08)
  use mpi_f08
#elif !defined(HEADER)
  use mpi
#endif
  implicit none
#ifdef HEADER
  include 'mpif.h'
#endif
contains
#ifdef F08
  subroutine add(in, in_out, count, datatype)
    use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
    type(c_ptr), value :: in, in_out
    integer :: count
    type(MPI_Datatype) :: datatype
    integer, pointer :: terms(:), sums(:)
    call c_f_pointer(in, terms, [count])
    call c_f_pointer(in_out, sums, [count])
#else
  subroutine add(terms, sums, count, datatype)
    integer :: count, datatype, terms(count), sums(count)
#endif
    if (datatype /= MPI_INTEGER) error stop 'the operation is given another type'
    sums = sums + terms
  end subroutine
end module

program bindings
  use binding
  implicit none
  integer, parameter :: length = 20000
  integer, asynchronous :: sent(2 * length)
  integer :: got(length), rank, ranks, left, token, stage, left_in, out, error, key, i
  logical :: over, announced
  real :: draw
  HANDLE(MPI_Comm) :: ring
  HANDLE(MPI_Datatype) :: alternate
  HANDLE(MPI_Op) :: addition
  HANDLE(MPI_Request) :: requests(1)

  call MPI_Init(error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  if (ranks < 2) error stop 'a world of one'
  call MPI_Cart_create(MPI_COMM_WORLD, 1, [ranks], [.true.], .false., ring, error)
  call MPI_Comm_rank(ring, rank, error)
  call MPI_Comm_set_name(ring, 'the ring', error)
  call MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, key, 0_MPI_ADDRESS_KIND, error)
  call MPI_Comm_set_attr(ring, key, 2_MPI_ADDRESS_KIND**40, error)
  call MPI_Type_vector(length, 1, 2, MPI_INTEGER, alternate, error)
  call MPI_Type_commit(alternate, error)
  call MPI_Op_create(add, .true., addition, error)
  left = modulo(rank - 1, ranks)
  call random_init(repeatable=.false., image_distinct=.true.)
  call random_number(draw)
  token = int(draw * 1e8)
  call MPI_Bcast(token, 1, MPI_INTEGER, 0, ring, error)
  if (rank == 0) open (newunit=out, file='out', status='replace')

  stage = 0
  over = .false.
  do while (.not. over)
    left_in = stage
    sent = [(token + stage + rank * i, i=1, 2 * length)]
    call MPI_Isend(sent, 1, alternate, modulo(rank + 1, ranks), 7, ring, requests(1), error)
    announced = .false.
    do while (stage == left_in .and. .not. over)
      call reduce()
      if (rank == 0 .and. .not. announced) then
        write (out, '(z16.16, 1x, i0)') token, stage
        flush (out)
      end if
      announced = .true.
      call look_at_gates()
    end do
    call collect()
    call check_communicator()
  end do

  call MPI_Finalize(error)
  if (rank == 0) write (out, '(z16.16, a)') token, ' ok'

contains
  subroutine reduce()
    integer :: total
    total = token + rank
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, addition, ring, error)
    if (error /= MPI_SUCCESS .or. total /= ranks * token + ranks * (ranks - 1) / 2) error stop 'wrong sum'
  end subroutine

  subroutine look_at_gates()
    character(16) :: gate
    logical :: seen(2)
    write (gate, '(a, i0)') 'gate', stage + 1
    inquire (file='finish', exist=seen(1))
    inquire (file=gate, exist=seen(2))
    call MPI_Bcast(seen, 2, MPI_LOGICAL, 0, ring, error)
    if (seen(2)) stage = stage + 1
    over = seen(1) .and. .not. seen(2)
  end subroutine

  subroutine collect()
    STATUS :: status
    integer :: count, which
    call MPI_Recv(got, length, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, ring, status, error)
    call MPI_Get_count(status, MPI_INTEGER, count, error)
    if (SOURCE_OF(status) /= left .or. count /= length) error stop 'wrong status'
    if (any(got /= [(token + left_in + left * i, i=1, 2 * length, 2)])) error stop 'wrong message'
    call MPI_Waitany(1, requests, which, MPI_STATUS_IGNORE, error)
    if (requests(1) /= MPI_REQUEST_NULL) error stop 'the request is left'
#ifndef F08
    ! MPICH 4.0's mpi_f08 counts from 0.
    if (which /= 1) error stop 'wrong index'
#endif
  end subroutine

  subroutine check_communicator()
    character(MPI_MAX_OBJECT_NAME) :: name
    integer(MPI_ADDRESS_KIND) :: attribute
    integer :: used, sizes(1), place(1)
    logical :: found, periodic(1)
    call MPI_Comm_get_name(ring, name, used, error)
    if (name /= 'the ring' .or. used /= 8) error stop 'wrong name'
    call MPI_Comm_get_attr(ring, key, attribute, found, error)
    if (.not. found .or. attribute /= 2_MPI_ADDRESS_KIND**40) error stop 'wrong attribute'
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, attribute, found, error)
    if (.not. found .or. attribute < 32767 .or. attribute > huge(0)) error stop 'wrong tag limit'
    call MPI_Cart_get(ring, 1, sizes, periodic, place, error)
    if (sizes(1) /= ranks .or. .not. periodic(1) .or. place(1) /= rank) error stop 'wrong topology'
  end subroutine
end program
