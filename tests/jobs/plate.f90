! Heat spreads over a plate from one hot edge. The output gains a line every 20 steps.
program plate
  use iso_fortran_env, only: output_unit
  implicit none
  integer, parameter :: n = 1000, steps = 2000
  real(8), allocatable :: heat(:, :, :)
  integer :: step, i, j, old, new, ignored

  allocate (heat(0:n + 1, 0:n + 1, 0:1), source=1d0)
  heat(0, :, :) = 100
  do step = 1, steps
    new = mod(step, 2)
    old = 1 - new
    !$omp parallel do private(i)
    do j = 1, n
      do i = 1, n
        heat(i, j, new) = (heat(i - 1, j, old) + heat(i + 1, j, old) + heat(i, j - 1, old) + heat(i, j + 1, old))/4
      end do
    end do
    if (mod(step, 20) == 0) then
      write (output_unit, '(i6, es25.16)') step, sum(heat(:, :, new))
      flush (output_unit)
    end if
  end do
  read (*, *, iostat=ignored)
end program plate
